"""Times what profiling costs Temper, and what torch.profiler costs transformers + PEFT, on one model on the CPU.

Both record shapes, stacks, FLOPs and memory. A step's time is the least of all rounds, since noise only adds.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig

from . import trainer
from .job import ROOT, SMOLLM2, Job, Row, write_rows
from .samples import Lora, chain_rows, write_adapter
from .speed import positive

BATCH_SIZE = 2

MODES = ("off", "waiting", "recording")


@dataclass(frozen=True)
class Timing:
    step: float  # seconds, of the fastest step after the first
    export: float = 0
    trace_bytes: int = 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare-profilers", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="a folder or hub name; default: %(default)s")
    for name, default, meaning in (
        ("--rounds", 4, "runs of each trainer in each mode"),
        ("--steps", 3, "timed steps in a run, which are also the recorded ones"),
        ("--length", 64, f"tokens in each of a step's {BATCH_SIZE} rows"),
        ("--threads", len(os.sched_getaffinity(0)), "for each trainer"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning}; default: %(default)s")
    return parser.parse_args()


def time_temper(job: Job, mode: str, options: argparse.Namespace, work: Path) -> Timing:
    (work / "job.toml").write_text(job.as_toml(), encoding="utf-8")
    overrides = [f"output_dir={work}/run", "device=cpu", f"threads={options.threads}"]
    if mode != "off":
        wait = 0 if mode == "recording" else 1 + options.steps
        overrides += [f"profiler.{switch}=true" for switch in ("enabled", "profile_memory", "with_flops")]
        overrides += [f"profiler.schedule.{key}" for key in (f"wait={wait}", "warmup=1", f"active={options.steps}")]
    command = [str(ROOT / "train"), str(work / "job.toml"), *overrides]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        raise SystemExit(f"error: ./train ended with status {result.returncode}:\n{result.stderr}")
    lines = [json.loads(line) for line in (work / "run/metrics.jsonl").read_text().splitlines()]
    step = min(line["tokens"] / line["tokens_per_second"] for line in lines[1:])
    if mode != "recording":
        return Timing(step)
    (export,) = re.findall(r"written in ([\d.]+) s", result.stderr)
    return Timing(step, float(export), next(work.rglob("*.json.gz")).stat().st_size)


def time_pytorch(job: Job, rows: list[Row], mode: str, options: argparse.Namespace, work: Path) -> Timing:
    def fastest_step() -> float:
        return min(step.tokens / step.tokens_per_second for step in trainer.train(job, rows).steps[1:])

    if mode == "off":
        return Timing(fastest_step())
    # The window outlasts the run, so that its export falls in no step.
    wait = 0 if mode == "recording" else 2 + options.steps
    schedule = torch.profiler.schedule(wait=wait, warmup=1, active=1 + options.steps)
    switches = dict.fromkeys(("record_shapes", "with_stack", "with_flops", "profile_memory"), True)
    with (
        torch.profiler.profile(schedule=schedule, **switches) as profile,
        register_optimizer_step_post_hook(lambda *_: profile.step()),
    ):
        step = fastest_step()
        began = time.perf_counter()
    if mode != "recording":
        return Timing(step)
    trace = work / "trace.json.gz"
    profile.export_chrome_trace(str(trace))
    profile.export_stacks(str(work / "stacks.txt"))
    profile.key_averages(group_by_input_shape=True).table(sort_by="self_cpu_time_total", row_limit=25)
    return Timing(step, time.perf_counter() - began, trace.stat().st_size)


def print_line(name: str, timings: dict[str, list[Timing]]) -> None:
    off, waiting, recording = (min(timing.step for timing in timings[mode]) for mode in MODES)
    noise = sorted(timing.step for timing in timings["off"])[len(timings["off"]) // 2] / off - 1
    export = min(timings["recording"], key=lambda timing: timing.export)
    print(
        f"{name:<16}{off * 1e3:>10.1f} ms{noise:>8.2%}{waiting / off - 1:>+10.2%}{recording / off - 1:>+11.2%}"
        f"{export.export:>9.3f} s{export.trace_bytes / 1024:>8.0f} KiB"
    )


def compare(options: argparse.Namespace, work: Path) -> None:
    torch.set_num_threads(options.threads)
    vocabulary = AutoConfig.from_pretrained(options.model).vocab_size
    chains = chain_rows(BATCH_SIZE * (1 + options.steps), vocabulary, options.length, options.length)
    rows = [Row(row.input_ids, row.input_ids) for row in chains]
    adapter = write_adapter(work / "adapter", options.model, Lora())
    job = Job(options.model, write_rows(work / "rows.jsonl", rows), adapter, batch_size=BATCH_SIZE, lr=2e-5)

    ours: dict[str, list[Timing]] = {mode: [] for mode in MODES}
    theirs: dict[str, list[Timing]] = {mode: [] for mode in MODES}
    for _ in range(options.rounds):
        for mode in MODES:
            ours[mode].append(time_temper(job, mode, options, Path(tempfile.mkdtemp(dir=work))))
            theirs[mode].append(time_pytorch(job, rows, mode, options, Path(tempfile.mkdtemp(dir=work))))
    print(f"LoRA, {options.model}, {BATCH_SIZE} x {options.length} tokens, {options.threads} threads")
    print(f"{options.steps} steps recorded; noise is how far the median round is from the best, with the profiler off")
    print(f"{'':<16}{'step, off':>13}{'noise':>8}{'waiting':>10}{'recording':>11}{'export':>11}{'trace':>12}")
    print_line("Temper", ours)
    print_line("torch.profiler", theirs)


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="temper-compare-") as work:
        compare(options, Path(work))


if __name__ == "__main__":
    main()
