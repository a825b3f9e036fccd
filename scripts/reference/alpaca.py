"""Alpaca rows as tokens and labels, worked out with transformers' tokenizer and without Temper."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from .job import NO_LOSS, Row

# Stanford Alpaca's two prompts, each with a newline after it.
_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)
_WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n"
)


def alpaca_rows(path: Path, model: str) -> list[Row]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = []
    for example in json.loads(path.read_text(encoding="utf-8")):
        prompt = (_WITH_INPUT if example["input"] else _WITHOUT_INPUT).format_map(example)
        encoded = tokenizer(prompt + example["output"], return_offsets_mapping=True)
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        labels = [NO_LOSS if end <= len(prompt) else token for token, (_, end) in tokens]
        rows.append(Row([*encoded["input_ids"], tokenizer.eos_token_id], [*labels, tokenizer.eos_token_id]))
    return rows
