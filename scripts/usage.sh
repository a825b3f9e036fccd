# shellcheck shell=bash
# Sourced by a script whose opening comment is its help. It answers -h and --help.

usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

refuse() {
  echo "${0##*/}: $1" >&2
  usage >&2
  exit 2
}

for argument; do
  [[ $argument != -h && $argument != --help ]] || { usage && exit; }
done
