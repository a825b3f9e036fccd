"""Mistral, Qwen2, Qwen3 and a Llama with biases, each trained in full and with LoRA."""

from functools import partial

from .checks import METHODS, Check, tiny
from .samples import FAMILY_MODELS


def all_checks() -> dict[str, Check]:
    return {
        f"family-{name}-{method}": partial(tiny, shape, method)
        for name, shape in FAMILY_MODELS.items()
        for method in METHODS
    }
