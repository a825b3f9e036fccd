"""Times Temper and the tokenizers library on the same text and threads, and Temper alone on larger files.

Temper's time runs from the start of `./train tokenize` to its first line, when every row has been read, parsed,
tokenized and stored. The library's is that of encode_batch_fast alone, on texts that are already in memory.
Exits 1 if Temper is slower, if its time is not linear, or if its memory exceeds the token ids by 300 MB.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from .job import ROOT, SMOLLM2, Job
from .speed import positive
from .tokenizer_checks import MODEL, text_row

MB = 1_000_000
BLOCK_MB = 20  # of new text; larger files repeat it
SPARE_MB = 300
LINEAR_WITHIN = 1.25


@dataclass(frozen=True)
class Load:
    seconds: float
    peak_bytes: int
    first_ids: list[int]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare-tokenizing", description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a folder or hub name; default: %(default)s")
    parser.add_argument("--sizes", type=positive, nargs="+", default=[100, 1000], help="in MB; default: %(default)s")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    return parser.parse_args()


def make_texts(tokenizer: Any, size: int) -> list[str]:
    """Sentences of 300,000 words by Zipf's law, so that a cache of words helps about as much as it does on prose."""
    rng = random.Random(0)
    parts = [text for n in range(300, 20_000) if (text := tokenizer.decode([n]).strip()).isalpha()]
    words = parts + ["".join(rng.choices(parts, k=2)) for _ in range(300_000 - len(parts))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def sentence() -> str:
        end = rng.choice((". ", ". ", ", ", "?\n\n", f" {rng.randrange(10_000)}. "))
        return " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(4, 24))) + end

    texts: list[str] = []
    while size > 0:
        texts.append("".join(sentence() for _ in range(rng.randint(2, 30))))
        size -= len(as_line(texts[-1]))
    return texts


def as_line(text: str) -> bytes:
    return json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"


def run_temper(config: Path, threads: int) -> Load:
    began = time.perf_counter()
    command = [str(ROOT / "train"), "tokenize", str(config), f"threads={threads}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        line = process.stdout.readline()
        seconds = time.perf_counter() - began
        if not line:
            raise SystemExit(f"error: ./train failed:\n{process.stderr.read().decode()}")
        status = Path(f"/proc/{process.pid}/status").read_text()  # it is still there, waiting on the full pipe
        process.terminate()
    return Load(seconds, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]), json.loads(line)["input_ids"])


def run_library(tokenizer: Any, texts: list[str]) -> tuple[float, int]:
    """Seconds and tokens."""
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    began = time.perf_counter()
    tokens = sum(len(row) for at in range(0, len(texts), 1000) for row in encode(texts[at : at + 1000]))
    return time.perf_counter() - began, tokens


def compare(options: argparse.Namespace, work: Path) -> list[str]:
    """Prints the table, and returns the misses."""
    sizes = sorted(options.sizes)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    tokenizer.save_pretrained(work)
    (work / "config.json").write_text(json.dumps(MODEL | {"model_type": "llama"}))
    data, config = work / "rows.jsonl", work / "job.toml"
    config.write_text(Job(str(work), data, data_format="text").as_toml(), encoding="utf-8")
    block_mb = min(BLOCK_MB, sizes[0])
    texts = make_texts(tokenizer, block_mb * MB)
    block = b"".join(map(as_line, texts))

    seconds, block_tokens = run_library(tokenizer, texts)
    library_rate = len(block) / MB / seconds
    print(f"{options.tokenizer}, {options.threads} threads. tokenizers: {library_rate:.1f} MB/s on {block_mb} MB")
    print(f"{'MB':>6}{'seconds':>10}{'MB/s':>8}{'x tokenizers':>14}{'ids, MB':>10}{'peak, MB':>10}", flush=True)
    misses, rates = [], []
    for size in sizes:
        repeats = round(size / block_mb)
        with data.open("wb") as file:
            file.writelines(itertools.repeat(block, repeats))
        load = run_temper(config, options.threads)
        if load.first_ids != text_row(tokenizer, texts[0]).input_ids:
            raise SystemExit("error: the two did not do the same work: their ids for the first row differ")
        megabytes, ids, peak = repeats * len(block) / MB, repeats * block_tokens * 4 / MB, load.peak_bytes / MB
        rates.append(rate := megabytes / load.seconds)
        ratio = rate / library_rate
        print(f"{megabytes:>6.0f}{load.seconds:>10.2f}{rate:>8.1f}{ratio:>14.2f}{ids:>10.0f}{peak:>10.0f}", flush=True)
        limits = {"slower": ratio < 1, "not linear": rate * LINEAR_WITHIN < rates[0], "memory": peak > ids + SPARE_MB}
        misses += [f"{what} at {size} MB" for what, missed in limits.items() if missed]
    return misses


def main() -> None:
    options = parse_arguments()
    os.environ |= {"RAYON_NUM_THREADS": str(options.threads), "TOKENIZERS_PARALLELISM": "true"}
    with tempfile.TemporaryDirectory(prefix="temper-compare-") as work:
        if misses := compare(options, Path(work)):
            raise SystemExit(f"MISS: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
