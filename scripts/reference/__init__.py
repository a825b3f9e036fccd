"""Comparisons of Temper with transformers and PEFT. The programs are parity, goldens and speed."""

import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
