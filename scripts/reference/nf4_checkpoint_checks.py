"""QLoRA on a checkpoint that transformers and bitsandbytes quantized, against PEFT on its dequantized weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from . import temper, trainer
from .checks import STEPS, Check
from .figures import Figure, step_errors, update_error
from .job import Job, write_rows
from .samples import FAMILY_MODELS, Lora, Shape, chain_rows, write_adapter, write_model


def _write_quantized_and_restored(model: str, quantized: Path, restored: Path, nested: bool) -> None:
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    small = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )
    small.save_pretrained(quantized)
    dense = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, codes in small.named_parameters():
        if hasattr(codes, "quant_state"):
            weight = dense.get_parameter(name)
            # As one row: on the CPU, bitsandbytes takes the wrong scales where a block crosses rows.
            codes.quant_state.shape = torch.Size((1, weight.numel()))
            weight.data = dequantize_4bit(codes.data, codes.quant_state).reshape(weight.shape)
    dense.save_pretrained(restored)


def nf4_checkpoint(shape: Shape, nested: bool, work: Path) -> Iterator[Figure]:
    # The MLP's matrices have more than one block of nested scales, and Qwen2's o_proj has rows of half a block.
    model = write_model(work / "model", replace(shape, hidden=64, intermediate=320))
    quantized, restored = work / "quantized", work / "restored"
    _write_quantized_and_restored(model, quantized, restored, nested)
    rows = chain_rows(4 * STEPS, shape.vocabulary, shortest=8, longest=60)
    adapter = write_adapter(work / "adapter", str(restored), Lora())
    job = Job(str(restored), write_rows(work / "rows.jsonl", rows), adapter, batch_size=4)

    want = trainer.train(job, rows)
    settings = ("method=qlora", f"quantization.double_quant={str(nested).lower()}")
    run = temper.train(replace(job, model=str(quantized)), work, *settings)
    yield from step_errors(run.steps, want.steps)
    yield update_error(want.start, run.tensors(), trainer.trained_tensors(want.model))


def all_checks() -> dict[str, Check]:
    return {
        "nf4-checkpoint-plain": partial(nf4_checkpoint, FAMILY_MODELS["qwen3"], False),
        "nf4-checkpoint-nested": partial(nf4_checkpoint, FAMILY_MODELS["qwen2"], True),
    }
