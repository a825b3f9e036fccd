"""TensorBoard's own reader finds metrics.jsonl's values in a run's event files, each once."""

import json
import logging
import signal
import struct
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from .checks import Check
from .figures import Figure, none_of
from .job import ROOT, write_rows
from .samples import chain_rows
from .temper import TemperError

STEPS = 60
CONFIG = f"""
device = "cpu"
threads = 1
method = "full"
max_steps = {STEPS}
model.preset = "tiny"
dataset.format = "tokens"
eval.fraction = 0.05
eval.every_n_steps = 10
checkpoint.every_n_steps = 20
"""

Scalars = dict[str, list[tuple[int, float, float]]]  # by tag: (step, time, value)


def _tag(field: str) -> str:
    if field.startswith("eval_"):
        return field.replace("_", "/", 1)
    return f"memory/{field}" if field.endswith("_bytes") else f"train/{field}"


def _logged(run: Path) -> Scalars:
    scalars: Scalars = defaultdict(list)
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        for field in line.keys() - {"step", "time"}:
            (as_float32,) = struct.unpack("f", struct.pack("f", line[field]))
            scalars[_tag(field)].append((line["step"], line["time"], as_float32))
    return dict(scalars)


def _reader(run: Path, *, purge: bool) -> EventAccumulator:
    return EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}, purge_orphaned_data=purge)


def _differences(what: str, reader: EventAccumulator, want: Scalars) -> Figure:
    reader.Reload()
    got = {
        tag: [(event.step, event.wall_time, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }
    return none_of(what, [tag for tag in sorted(got.keys() | want.keys()) if got.get(tag) != want.get(tag)])


def _train(work: Path, stop: signal.Signals | None = None, after_step: int = 0) -> None:
    """Trains in work/run, to the end or until that step is logged."""
    config, metrics = work / "job.toml", work / "run/metrics.jsonl"
    config.write_text(CONFIG)
    rows = write_rows(work / "rows.jsonl", chain_rows(4 * STEPS, 512, shortest=100, longest=200))
    command = [str(ROOT / "train"), str(config), f"dataset.path={rows}", f"output_dir={work / 'run'}"]
    with (work / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as job:
        while stop and job.poll() is None:
            if metrics.exists() and f'"step": {after_step},' in metrics.read_text():
                job.send_signal(stop)
                break
            time.sleep(0.005)
    if job.returncode not in ((128 + stop, -stop) if stop else (0,)):
        raise TemperError(f"./train ended with status {job.returncode}:\n{(work / 'log').read_text()}")


def _finished(run: Path) -> Iterator[Figure]:
    want = _logged(run)
    yield Figure("steps", len(want["train/loss"]), at_least=STEPS, at_most=STEPS)
    yield Figure("evaluations", len(want.get("eval/loss", [])), at_least=STEPS // 10)
    # Without purging, the reader would show a step that is there twice.
    yield _differences("tags that differ", _reader(run, purge=False), want)


def unbroken(work: Path) -> Iterator[Figure]:
    _train(work)
    yield from _finished(work / "run")


def resumed(work: Path) -> Iterator[Figure]:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each restart
    run = work / "run"
    _train(work, signal.SIGTERM, after_step=5)
    watching = _reader(run, purge=True)
    yield _differences("tags that differ, stopped", watching, _logged(run))
    _train(work, signal.SIGKILL, after_step=25)  # past a checkpoint, so some steps are taken again
    watching.Reload()
    _train(work)
    yield from _finished(run)
    yield _differences("the same, in a reader left open", watching, _logged(run))


def all_checks() -> dict[str, Check]:
    return {"curves-unbroken": unbroken, "curves-resumed": resumed}
