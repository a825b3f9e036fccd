"""Times Temper and transformers + PEFT in turn on the CPU: SmolLM2-135M in fp32, the same rows, the same threads.

The peer uses SDPA and fused AdamW, with no padding, mask or cache. Each run's first step is left out of its rate.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import harmonic_mean, median

import torch
from transformers import AutoConfig

from . import temper, trainer
from .figures import step_error
from .job import SMOLLM2, Job, Row, Step, write_rows
from .samples import Lora, chain_rows, write_adapter

BATCH_SIZE = 2


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("--method", choices=("lora", "full"), default="lora", help="default: %(default)s")
    for name, default, meaning in (
        ("--rounds", 3, "runs of each trainer"),
        ("--steps", 3, "timed steps in a run"),
        ("--length", 512, f"tokens in each of a step's {BATCH_SIZE} rows"),
        ("--threads", len(os.sched_getaffinity(0)), "for each trainer"),
    ):
        parser.add_argument(name, type=positive, default=default, help=f"{meaning}; default: %(default)s")
    return parser.parse_args()


def rate(steps: Sequence[Step]) -> float:
    return harmonic_mean([step.tokens_per_second for step in steps[1:]])


def compare(options: argparse.Namespace, work: Path) -> None:
    torch.set_num_threads(options.threads)
    vocabulary = AutoConfig.from_pretrained(SMOLLM2).vocab_size
    chains = chain_rows(BATCH_SIZE * (1 + options.steps), vocabulary, options.length, options.length)
    rows = [Row(row.input_ids, row.input_ids) for row in chains]  # all labelled: Temper skips the head where not
    adapter = write_adapter(work / "adapter", SMOLLM2, Lora()) if options.method == "lora" else None
    job = Job(SMOLLM2, write_rows(work / "rows.jsonl", rows), adapter, batch_size=BATCH_SIZE, lr=2e-5)

    print(f"{options.method}, {SMOLLM2}, {BATCH_SIZE} x {options.length} tokens, {options.threads} threads; tokens/s")
    print(f"{'round':<8}{'Temper':>10}{'transformers':>14}{'ratio':>8}", flush=True)
    results = []
    for number in range(1, options.rounds + 1):
        ours = temper.train(job, work, f"threads={options.threads}").steps
        theirs = trainer.train(job, rows).steps
        loss = step_error("loss", ours, theirs, 1e-3)
        if not loss.passed:
            raise SystemExit(
                f"error: the two did not do the same work: losses differ by {loss.value:.2g}, {loss.detail}"
            )
        results.append((rate(ours), rate(theirs), rate(ours) / rate(theirs)))
        print_line(str(number), *results[-1])
    print_line("median", *(median(column) for column in zip(*results, strict=True)))


def print_line(label: str, ours: float, theirs: float, ratio: float) -> None:
    print(f"{label:<8}{ours:>10.1f}{theirs:>14.1f}{ratio:>8.2f}", flush=True)


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="temper-compare-") as work:
        try:
            compare(options, Path(work))
        except temper.TemperError as error:
            raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
