# A real CUPTI trace of a tiny run's last two steps.

# What `trace summary --json` says limits its figures, such as dropped records.
trace_notes() { awk '/"notes": \[$/ { inside = 1; next } inside && /^ *\]/ { exit } inside' "$work/output" | tr -s ' \n' ' '; }

check_trace() {
  local kernels tied notes
  if ! run "$program" trace summary "$1" --json; then
    fail "profiler: the trace cannot be read: $(why_it_failed)"
    return
  fi
  notes=$(trace_notes)
  if [[ -n $notes ]]; then
    fail "profiler: the trace is flawed:${notes% }"
  elif ! kernels=$(printed kernels) || ! tied=$(printed kernels_tied) || ((kernels == 0)); then
    fail "profiler: the trace has no kernels"
  elif ((tied != kernels)); then
    fail "profiler: $((kernels - tied)) of the $kernels kernels are tied to no op"
  else
    pass "profiler: each of the $kernels kernels is tied to its op, and no record was dropped"
  fi
}

stage_profiler() {
  local trouble
  if ! train_tiny profiled "${fast_bf16[@]}" method=qlora profiler.enabled=true profiler.profile_memory=true \
    profiler.schedule.wait=1 profiler.schedule.warmup=1 "profiler.schedule.active=$((tiny_steps - 2))"; then
    fail "profiler: $(why_it_failed)"
  # A run goes on without CUPTI, whatever is wrong with it. Only its absence is no fault.
  elif ! trouble=$(first_line 'no GPU rows'); then
    check_trace "$work/runs/profiled/profiling_outputs/iteration-$tiny_steps"
  elif [[ $trouble == *libcupti.so*" was not found"* ]]; then
    skip "profiler: $trouble"
  else
    fail "profiler: $trouble"
  fi
}
