# NVIDIA's compute-sanitizer on one step of a tiny run.

# sanitize SANITIZER TOOL [KEY=VALUE...]
sanitize() {
  local options=(--tool "$2" --error-exitcode 1 --report-api-errors no)
  # Allocations otherwise lie back to back, and an overrun into the next one passes.
  [[ $2 != memcheck ]] || options+=(--padding 1024)
  if run env TEMPER_ISOLATE_TENSORS=1 "$1" "${options[@]}" "$program" \
    "${tiny_job[@]}" "output_dir=$work/runs/$2" max_steps=1 "${@:3}"; then
    pass "sanitizer: $2 finds nothing"
  elif grep -q 'Device not supported' "$work/output"; then
    skip "sanitizer: $2 does not support this device"
  else
    fail "sanitizer: $2: $(why_it_failed)"
  fi
}

stage_sanitizer() {
  local sanitizer
  if ! sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer); then
    skip "sanitizer: compute-sanitizer is not installed"
    return
  fi
  sanitize "$sanitizer" memcheck "${fast_bf16[@]}"
  # Races are looked for in Temper's own kernels.
  sanitize "$sanitizer" racecheck "${portable_bf16[@]}"
}
