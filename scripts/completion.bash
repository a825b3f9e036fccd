#!/usr/bin/env bash
# Bash completion for temper and ./train; source it. The program says what may come next (src/cli/completion.cpp).

_temper() {
  local program=${1/#\~\//"$HOME"/} typed=$2 words answer
  # COMP_WORDS is split at each = too. The dot keeps the last word when it is empty.
  # shellcheck disable=SC2162 # a backslash keeps a space in a word
  read -a words <<<"${COMP_LINE:0:COMP_POINT}."
  words[-1]=${words[-1]%.}
  mapfile -t answer < <("$program" --complete "${words[@]:1}" 2>/dev/null)
  COMPREPLY=("${answer[@]:1}")

  case ${answer[0]:-} in
    configs)
      compopt -o filenames
      mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -o plusdirs -f -X '!*.toml' -- "$typed")
      ;;
    files) compopt -o default ;;
    keys) compopt -o nospace ;;
  esac
}

complete -F _temper temper ./train
