# The speed of the shipped recipes, and their memory against the plan and the driver's count.

readonly warmup_steps=3 timed_steps=5

timed_median() { metric "$1" "$2" | tail -n +$((warmup_steps + 1)) | head -n "$timed_steps" | sort -g | sed -n "$((timed_steps / 2 + 1))p"; }
enough_steps() { (($(metric "$1" step | wc -l) >= warmup_steps + timed_steps)); }
mebibytes() { awk -v bytes="$1" 'BEGIN { printf "%.1f MiB", bytes / 1048576 }'; }

# Of the whole GPU, since a container often hides each process's share.
used_mebibytes() { ask_driver memory.used "--id=$CUDA_VISIBLE_DEVICES"; }

# run_timed RUN ARGUMENT... sets $driver_bytes to what the run took of the GPU, or to nothing if that is not known.
# The run is stopped when it has taken enough steps, so that it never writes gigabytes of random weights.
run_timed() {
  local before during
  driver_bytes=
  before=$(used_mebibytes)
  start "$program" "${@:2}" "output_dir=$work/runs/$1"
  while is_running && ! enough_steps "$1"; do sleep 0.1; done
  # After the timed steps, which asking could slow, and when the libraries have loaded all their kernels.
  if [[ -n $before ]] && during=$(used_mebibytes) && is_running; then driver_bytes=$(((during - before) << 20)); fi
  stop
}

# report_speed WHAT RUN
report_speed() {
  local rate lora_rate figures
  rate=$(timed_median "$2" tokens_per_second)
  lora_rate=$(timed_median speed-lora tokens_per_second)
  figures=$(printf '%.0f tokens/s, %.1f TFLOP/s' "$rate" "$(timed_median "$2" tflops_per_second)")
  if [[ $2 != speed-lora ]] && enough_steps speed-lora; then
    figures+=$(awk -v a="$rate" -v b="$lora_rate" 'BEGIN { printf ", %.2f times the tokens/s of LoRA", a / b }')
  fi
  pass "$1: $figures"
}

# check_memory WHAT RUN ARGUMENT...
check_memory() {
  local planned arena reserve peak verdict=pass
  if ! run "$program" plan "${@:3}" --json || ! planned=$(printed peak_memory_bytes) ||
    ! arena=$(printed reserved_memory_bytes) || ! reserve=$(printed library_reserve_bytes); then
    fail "$1: there is no plan: $(why_it_failed)"
    return
  fi
  peak=$(metric "$2" peak_memory_bytes | sort -n | tail -n 1)
  if [[ $peak == "$planned" ]]; then
    pass "$1: the peak is the planned $(mebibytes "$peak"), to the byte"
  else
    fail "$1: the peak is $peak bytes, but the plan says $planned"
  fi

  if [[ -z $driver_bytes ]]; then
    skip "$1: nvidia-smi did not say how much of the GPU was in use during the run"
    return
  fi
  ((arena <= driver_bytes && driver_bytes <= arena + reserve)) || verdict=fail
  "$verdict" "$1: the driver counts $(mebibytes "$driver_bytes"): the arena's $(mebibytes "$arena") and an overhead of $(
    mebibytes $((driver_bytes - arena))) (from 0 to the planned $(mebibytes "$reserve"))"
}

check_recipe() {
  local what="$preset, $1, 2 x $tokens tokens" name=speed-$1
  local job=("$root/configs/llama2_7b_$1.toml" "model.preset=$preset" dataset.format=synthetic "max_seq_len=$tokens"
    batch_size=2 gradient_accumulation_steps=1 device=cuda dtype=bf16 cuda.matmul=cublaslt)
  run_timed "$name" "${job[@]}"
  if ! enough_steps "$name"; then
    if [[ $1 == full ]] && ((status == 2)) && grep -q 'this run needs' "$work/output"; then
      skip "speed: $what: it does not fit this GPU"
    else
      fail "speed: $what: $(why_it_failed)"
    fi
  elif [[ $(metric "$name" loss && metric "$name" grad_norm) =~ null|nan|inf ]]; then
    fail "speed: $what: a loss or a gradient norm is not finite"
  else
    report_speed "speed: $what" "$name"
    check_memory "memory: $preset, $1" "$name" "${job[@]}"
  fi
}

stage_speed() {
  check_recipe lora
  check_recipe qlora
  check_recipe full
}
