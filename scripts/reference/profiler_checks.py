"""Holistic Trace Analysis and the TensorBoard plugin's parser read Temper's traces."""

import gzip
import json
import logging
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hta.trace_analysis import TraceAnalysis
from torch_tb_profiler.profiler import trace as tensorboard_trace
from torch_tb_profiler.profiler.data import RunProfileData

from .checks import Check, SkippedError
from .figures import Figure, none_of, relative
from .job import ROOT, Job, write_rows
from .samples import TINY_MODELS, chain_rows, write_model
from .temper import TemperError

Event = dict[str, Any]

# On this machine alone, however few cores it has.
MPIRUN = (
    *("mpirun", "-np", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "plm", "isolated"),
    *("--mca", "oob_tcp_if_include", "lo"),
)


def _schedule(wait: int, warmup: int, active: int) -> list[str]:
    steps = {"wait": wait, "warmup": warmup, "active": active}
    switches = ["profiler.enabled=True", "profiler.profile_memory=True", "profiler.output_dir=./profile-test"]
    return switches + [f"profiler.schedule.{key}={value}" for key, value in steps.items()]


def _profile(work: Path, program: str, overrides: list[str], launcher: tuple[str, ...] = ()) -> Path:
    """Trains a tiny model from within `work`, and returns the folder of its profiles."""
    if not (ROOT / program).exists():
        raise SkippedError(f"there is no {ROOT / program}; make sim builds it where there is a CUDA toolkit")
    shape = TINY_MODELS["llama3"]
    rows = write_rows(work / "rows.jsonl", chain_rows(32, shape.vocabulary, shortest=8, longest=24))
    (work / "job.toml").write_text(Job(write_model(work / "model", shape), rows).as_toml(), encoding="utf-8")
    command = [*launcher, str(ROOT / program), "job.toml", *overrides]
    result = subprocess.run(command, cwd=work, capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        raise TemperError(f"{program} ended with status {result.returncode}:\n{result.stderr}")
    return work / "profile-test"


def _slices(trace: Path) -> list[Event]:
    return [event for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"] if event["ph"] == "X"]


def _badly_nested(slices: list[Event]) -> list[str]:
    """In whole nanoseconds, as Perfetto holds them."""
    tracks = defaultdict(list)
    for event in slices:
        begin = round(event["ts"] * 1000)
        tracks[event["pid"], event["tid"]].append((begin, begin + round(event["dur"] * 1000), event["name"]))
    faults = []
    for track in tracks.values():
        open_ends: list[int] = []
        for begin, end, name in sorted(track, key=lambda item: (item[0], -item[1])):
            while open_ends and open_ends[-1] <= begin:
                open_ends.pop()
            if end < begin or (open_ends and end > open_ends[-1]):
                faults.append(name)
            open_ends.append(end)
    return faults


def _exactly(what: str, got: float, want: float) -> Figure:
    return Figure(what, got, at_least=want, at_most=want)


def _same(what: str, got: object, want: object) -> Figure:
    return none_of(what, [] if got == want else [f"{got}, not {want}"])


def _load_hta(folder: Path) -> Any:
    logging.getLogger("hta").setLevel(logging.ERROR)
    return TraceAnalysis(trace_dir=str(folder), include_last_profiler_step=True)


def _load_tensorboard(trace: Path, work: Path) -> Any:
    return RunProfileData.parse("rank0", None, str(trace), str(work))


def _gpu_rows(trace: Path, slices: list[Event], hta: Any, work: Path) -> Iterator[Figure]:
    kernels = [event for event in slices if event["cat"] == "kernel"]
    yield Figure("kernels", len(kernels), at_least=100)
    rows = hta.t.get_trace(0)
    on_gpu = rows[rows["stream"] > 0]
    yield _exactly("HTA: GPU rows", len(on_gpu), sum("stream" in event["args"] for event in slices))
    yield _exactly("HTA: of those, with no launch", int((on_gpu["index_correlation"] <= 0).sum()), 0)
    compute = float(hta.get_temporal_breakdown(visualize=False)["compute_time(us)"].iloc[0])
    total = sum(kernel["dur"] for kernel in kernels)
    yield Figure("HTA: compute time", relative(compute - total, total), at_most=0.01)

    parsed = _load_tensorboard(trace, work)
    yield _exactly("TensorBoard: kernels", int(parsed.kernel_stat["count"].sum()), len(kernels))
    # The plugin's last release is older than the category cuda_runtime, which PyTorch and its later sources use.
    with patch.dict(tensorboard_trace.EventTypeMap, cuda_runtime=tensorboard_trace.EventTypes.RUNTIME):
        by_op = {op.name: op.device_duration for op in _load_tensorboard(trace, work).op_list_groupby_name}
    products = {event["args"]["External id"] for event in slices if event["name"] == "matmul"}
    want = sum(kernel["dur"] for kernel in kernels if kernel["args"]["External id"] in products)
    yield Figure("TensorBoard: matmul's GPU time", relative(by_op["matmul"] - want, want), at_most=1e-4)


def one_rank(program: str, device: str, work: Path) -> Iterator[Figure]:
    folder = _profile(work, program, [f"device={device}", "max_steps=4", *_schedule(1, 1, 2)]) / "iteration-4"
    trace = folder / "rank0.pt.trace.json.gz"
    slices = _slices(trace)
    yield none_of("slices that do not nest", _badly_nested(slices))

    hta = _load_hta(folder)
    yield _same("HTA: wrong steps", hta.get_profiler_steps(), [2, 3])
    parsed = _load_tensorboard(trace, work)
    yield _same("TensorBoard: wrong steps", parsed.steps_names, ["2", "3"])
    calls = {op.name: op.calls for op in parsed.op_list_groupby_name}
    yield _exactly("TensorBoard: matmul calls", calls["matmul"], sum(event["name"] == "matmul" for event in slices))
    metrics = [json.loads(line) for line in next(work.glob("runs/*/metrics.jsonl")).read_text().splitlines()]
    peak = max(record.total_allocated for record in parsed.memory_snapshot.memory_records)
    yield _same("TensorBoard: wrong peak memory", peak, max(line["peak_memory_bytes"] for line in metrics[2:4]))
    if device == "cuda":
        yield from _gpu_rows(trace, slices, hta, work)


def two_ranks(work: Path) -> Iterator[Figure]:
    if not shutil.which("mpirun"):
        raise SkippedError("there is no mpirun")
    overrides = ["device=cpu", "max_steps_per_epoch=3", "gradient_accumulation_steps=2", *_schedule(1, 1, 1)]
    profiles = _profile(work, "train", overrides, MPIRUN)
    endings = (".pt.trace.json.gz", "_key_averages.txt", "_stacks.txt", "_memory_timeline.html")
    want = {"iteration-3", "iteration-3/report.html"}
    want |= {f"iteration-3/rank{rank}{ending}" for rank in (0, 1) for ending in endings}
    yield none_of("missing or stray files", sorted(want ^ {str(p.relative_to(profiles)) for p in profiles.rglob("*")}))

    hta = _load_hta(profiles / "iteration-3")
    yield _same("HTA: wrong ranks", sorted(hta.t.traces), [0, 1])
    yield _same("HTA: wrong steps", hta.get_profiler_steps(), [2])
    ranks = [_slices(profiles / f"iteration-3/rank{rank}.pt.trace.json.gz") for rank in (0, 1)]
    yield none_of("slices that do not nest", _badly_nested(ranks[0] + ranks[1]))
    # A rank cannot finish a collective before the other has begun it, so these overlap if the clocks agree.
    first, second = ([event for event in slices if event["name"].startswith("mpi:")] for slices in ranks)
    yield Figure("collectives", len(first), at_least=1)
    pairs = zip(first, second, strict=True)
    apart = [a["name"] for a, b in pairs if max(a["ts"], b["ts"]) > min(a["ts"] + a["dur"], b["ts"] + b["dur"])]
    yield none_of("collectives that do not overlap", apart)


def all_checks() -> dict[str, Check]:
    return {
        "profiler-cpu": partial(one_rank, "train", "cpu"),
        "profiler-simulator": partial(one_rank, "train-sim", "cuda"),
        "profiler-two-ranks": two_ranks,
    }
