"""Measures the resident peak of Temper and of transformers + PEFT on the CPU, beside Temper's plan.

Both train LoRA on SmolLM2-135M in fp32 for two steps of 2 x 512 tokens, each in a process of its own.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path

from transformers import AutoConfig

from . import temper, trainer
from .job import SMOLLM2, Job, Row, write_rows
from .samples import Lora, chain_rows, write_adapter
from .timed_runs import peak_resident_bytes

MIB = 1 << 20


def peer_peak(job: Job, rows: list[Row]) -> int:
    trainer.train(job, rows)
    return peak_resident_bytes()


def compare(work: Path) -> None:
    chains = chain_rows(4, AutoConfig.from_pretrained(SMOLLM2).vocab_size, 512, 512)
    rows = [Row(row.input_ids, row.input_ids) for row in chains]
    job = Job(SMOLLM2, write_rows(work / "rows.jsonl", rows), write_adapter(work / "adapter", SMOLLM2, Lora()))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peer = pool.apply(peer_peak, (job, rows))

    print(f"transformers + PEFT: {peer / MIB:.0f} MiB resident")
    print(f"{'Temper':<40}{'planned MiB':>12}{'resident MiB':>14}{'of the peer':>13}")
    for settings in ("method=lora", "method=lora memory.recompute=full", "method=qlora memory.recompute=full"):
        planned = temper.plan(job, work, *settings.split())["peak_memory_bytes"]
        metrics = temper.train(job, work, *settings.split()).final.parent / "metrics.jsonl"
        resident = json.loads(metrics.read_text().splitlines()[-1])["peak_resident_bytes"]
        print(f"{settings:<40}{planned / MIB:>12.0f}{resident / MIB:>14.0f}{resident / peer:>13.2f}", flush=True)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/compare-memory", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="temper-memory-") as work:
        compare(Path(work))


if __name__ == "__main__":
    main()
