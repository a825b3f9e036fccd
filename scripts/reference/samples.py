"""Seeded models, adapters and rows, written as transformers and PEFT write them."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from .job import NO_LOSS, Row
from .trainer import load_model

ALL_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Shape:
    hidden: int = 32
    intermediate: int = 48
    layers: int = 2
    heads: int = 4
    kv_heads: int = 4
    head_dim: int = 8
    vocabulary: int = 64
    norm_eps: float = 1e-5
    tied: bool = False
    theta: float = 1e4
    rope_scaling: dict[str, str | float] = field(default_factory=dict)
    spelling: int = 4  # the major version of transformers whose config.json this has
    dtype: str = "bfloat16"
    shard_size: str = "1GB"
    family: str = "llama"  # the model_type
    options: dict[str, object] = field(default_factory=dict)  # further keys of config.json


@dataclass(frozen=True)
class Lora:
    rank: int = 8
    alpha: float = 16
    targets: tuple[str, ...] = ALL_TARGETS
    rslora: bool = False


# With a head of 16 and a theta of 5000, one wavelength is kept, one is blended and six are stretched.
_LLAMA3_ROPE: dict[str, str | float] = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

TINY_MODELS = {
    "llama2": Shape(dtype="float16", shard_size="20KB"),
    "llama3": Shape(kv_heads=2, head_dim=16, tied=True, theta=5000, rope_scaling=_LLAMA3_ROPE),
    "linear": Shape(
        hidden=24,
        heads=3,
        kv_heads=1,
        vocabulary=67,
        norm_eps=1e-2,
        theta=500,
        rope_scaling={"type": "linear", "factor": 4.0},
        dtype="float32",
    ),
    "llama3-v5": Shape(heads=2, kv_heads=1, head_dim=16, theta=5000, rope_scaling=_LLAMA3_ROPE, spelling=5),
}

_MIXED_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]

# Every window is shorter than most rows.
FAMILY_MODELS = {
    "llama-biases": Shape(kv_heads=2, options={"attention_bias": True, "mlp_bias": True}),
    "mistral": Shape(family="mistral", kv_heads=2, options={"sliding_window": 7}),
    "mistral-mixed": Shape(
        family="mistral", layers=3, kv_heads=1, spelling=5, options={"sliding_window": 20, "layer_types": _MIXED_LAYERS}
    ),
    "qwen2": Shape(
        family="qwen2",
        kv_heads=2,
        tied=True,
        options={"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
    ),
    "qwen2-window-off": Shape(family="qwen2", kv_heads=1, options={"sliding_window": 5, "max_window_layers": 0}),
    "qwen3": Shape(family="qwen3", kv_heads=2, head_dim=16, tied=True, norm_eps=1e-2),
    "qwen3-mixed": Shape(
        family="qwen3",
        layers=3,
        kv_heads=2,
        head_dim=12,
        spelling=5,
        options={"attention_bias": True, "use_sliding_window": True, "sliding_window": 9, "layer_types": _MIXED_LAYERS},
    ),
}


def write_model(folder: Path, shape: Shape) -> str:
    """Weights are large enough for attention to be sharp, so that a wrong rotation shows. No vector is 0 or 1."""
    config = AutoConfig.for_model(
        shape.family,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
        rms_norm_eps=shape.norm_eps,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=256,
        rope_parameters={"rope_theta": float(shape.theta), **shape.rope_scaling},
        **shape.options,
    )
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.5, generator=generator)
        elif parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.data.normal_(std=parameter.shape[1] ** -0.5, generator=generator)
    model.to(getattr(torch, shape.dtype)).save_pretrained(folder, max_shard_size=shape.shard_size)
    if shape.spelling == 4:
        _respell_as_version_4(folder / "config.json", shape)
    return str(folder)


def _respell_as_version_4(path: Path, shape: Shape) -> None:
    config = json.loads(path.read_text())
    del config["rope_parameters"], config["transformers_version"]
    config.pop("layer_types", None)
    config.update(shape.options)  # as they were given: version 5 nulls a window that is not in use
    if shape.head_dim * shape.heads == shape.hidden and shape.family != "qwen3":
        del config["head_dim"]
    config.update(rope_theta=shape.theta, rope_scaling=shape.rope_scaling or None, torch_dtype=config.pop("dtype"))
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def write_adapter(folder: Path, model: str, lora: Lora) -> Path:
    return write_adapter_of(folder, load_model(model), lora)


def write_adapter_of(folder: Path, model: torch.nn.Module, lora: Lora) -> Path:
    """B is not zero, so that A has a gradient from the first step."""
    torch.manual_seed(0)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets),
        use_rslora=lora.rslora,
    )
    adapted = get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    adapted.peft_config["default"].target_modules = list(lora.targets)  # a set is saved in a different order each time
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    return folder


def chain_rows(count: int, vocabulary: int, shortest: int, longest: int) -> list[Row]:
    """Rows of uneven length in which a token has one of 8 successors: there is a pattern, and a floor under the loss.

    A third of the rows have a masked prompt, and a third a masked stretch inside, as a conversation does.
    """
    rng = random.Random(0)
    successors = [rng.sample(range(vocabulary), 8) for _ in range(vocabulary)]
    rows = []
    for index in range(count):
        length = rng.randint(shortest, longest)
        ids = [rng.randrange(vocabulary)]
        while len(ids) < length:
            ids.append(rng.choice(successors[ids[-1]]))
        masked = (range(0), range(length // 2), range(length // 3, 2 * length // 3))[index % 3]
        rows.append(Row(ids, [NO_LOSS if at in masked else token for at, token in enumerate(ids)]))
    return rows
