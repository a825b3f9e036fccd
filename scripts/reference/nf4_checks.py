"""QLoRA against bitsandbytes and PEFT."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from . import temper, trainer
from .checks import STEPS, Check, _random_job, _smollm2_job
from .figures import Figure, none_of, step_errors, update_error
from .job import Job, Row
from .loading import load_final
from .samples import Shape

# Blocks of 64 cross the rows of every matrix, and the MLP's have several nested blocks, the last of them short.
MODEL = Shape(hidden=120, intermediate=344, kv_heads=2, head_dim=16, dtype="float32")
NESTED_BLOCK = 256


def _write_quantized(folder: Path, model: str, *, nested: bool, skipped: list[str] | None = None) -> str:
    """The checkpoint that transformers saves of a model which it loaded in 4 bits."""
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, llm_int8_skip_modules=skipped
    )
    quantized = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    quantized.save_pretrained(folder)
    return str(folder)


def _decoded(codes: torch.Tensor, state: QuantState) -> torch.Tensor:
    """As one row: on the CPU, bitsandbytes can take the wrong scales where a block crosses rows."""
    shape = state.shape
    state.shape = torch.Size((1, shape.numel()))
    return dequantize_4bit(codes, state).reshape(shape)


def _nearest_nested_scales(absmax: torch.Tensor, state: QuantState) -> torch.Tensor:
    """The bytes by the format's definition. bitsandbytes' CPU kernel uses a coarse lookup, and may be one off."""
    groups = (absmax - state.offset).split(NESTED_BLOCK)
    scaled = torch.cat([group * (1 / group.abs().max()) for group in groups])
    return (scaled[:, None].double() - state.state2.code.double()).abs().argmin(dim=1).to(torch.uint8)


def _write_dequantized(folder: Path, model: str) -> tuple[str, int]:
    """The model with its projections through NF4 and back, and the most by which a scale's byte was moved."""
    dense = trainer.load_model(model)
    moved = 0
    for name, parameter in dense.named_parameters():
        if name.endswith("_proj.weight"):
            absmax = quantize_4bit(parameter.data, blocksize=64, quant_type="nf4")[1].absmax
            codes, state = quantize_4bit(parameter.data, blocksize=64, quant_type="nf4", compress_statistics=True)
            nearest = _nearest_nested_scales(absmax, state)
            moved = max(moved, int((nearest.int() - state.absmax.int()).abs().max()))
            state.absmax = nearest
            parameter.data = _decoded(codes, state)
    dense.save_pretrained(folder)
    return str(folder), moved


def _write_decoded(folder: Path, model: str, quantized: str) -> str:
    """The model with the very weights that bitsandbytes decodes from its checkpoint."""
    stored = load_file(Path(quantized) / "model.safetensors")
    dense = trainer.load_model(model)
    for name, parameter in dense.named_parameters():
        parts = {key.removeprefix(f"{name}."): value for key, value in stored.items() if key.startswith(f"{name}.")}
        if parts:
            parameter.data = _decoded(stored[name], QuantState.from_dict(parts, torch.device("cpu")))
    dense.save_pretrained(folder)
    return str(folder)


def _against_peft(run: temper.Run, job: Job, rows: list[Row], *, float64_loss: bool = False) -> Iterator[Figure]:
    want = trainer.train(job, rows, float64_loss=float64_loss)
    yield from step_errors(run.steps, want.steps)
    yield update_error(want.start, run.tensors(), trainer.trained_tensors(want.model))


def same_codes(work: Path) -> Iterator[Figure]:
    """One code or absmax that differed would change the bits of every adapter after it."""
    job, _ = _random_job(work, MODEL, "lora", 2)
    settings = ("method=qlora", "quantization.double_quant=false")
    ours = temper.train(job, work, *settings).tensors()
    quantized = replace(job, model=_write_quantized(work / "nf4", job.model, nested=False))
    theirs = temper.train(quantized, work, *settings).tensors()
    yield none_of("adapters that differ in any bit", [name for name in theirs if not ours[name].equal(theirs[name])])


def quantized_here(model: str, work: Path) -> Iterator[Figure]:
    job, rows = _smollm2_job(work, "lora") if model == "smollm2" else _random_job(work, MODEL, "lora", STEPS)
    dequantized, moved = _write_dequantized(work / "dequantized", job.model)
    yield Figure("scale bytes from bitsandbytes'", moved, at_most=1)
    run = temper.train(job, work, "method=qlora")
    yield from _against_peft(run, replace(job, model=dequantized), rows, float64_loss=model == "smollm2")
    yield none_of("warnings on loading final/", load_final(run.final)[1])


def already_quantized(family: str, work: Path, *, nested: bool) -> Iterator[Figure]:
    """With one projection left as it was."""
    job, rows = _random_job(work, replace(MODEL, family=family), "lora", STEPS)
    skipped = ["lm_head", "model.layers.1.mlp.up_proj"]
    quantized = _write_quantized(work / "nf4", job.model, nested=nested, skipped=skipped)
    run = temper.train(replace(job, model=quantized), work, "method=qlora", f"quantization.double_quant={nested}")
    yield from _against_peft(run, replace(job, model=_write_decoded(work / "decoded", job.model, quantized)), rows)


def all_checks() -> dict[str, Check]:
    return {
        "nf4-codes": same_codes,
        "nf4-checkpoint-plain": partial(already_quantized, "qwen3", nested=False),
        "nf4-checkpoint-nested": partial(already_quantized, "qwen2", nested=True),
        "nf4-tiny-qlora": partial(quantized_here, "tiny"),
        "smollm2-qlora": partial(quantized_here, "smollm2"),
    }
