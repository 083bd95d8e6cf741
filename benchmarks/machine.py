"""The hardware, and the model that suits it."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.peers import ROOT

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hardware() -> dict[str, object]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "cpu": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }


def model() -> str:
    """A GPU would idle on the small model, so it gets 1.5 billion random weights."""
    if not torch.cuda.is_available():
        return SMALL_MODEL
    folder = ROOT / ".venv-peers" / "random-1.5b"
    if not (folder / "tokenizer.json").exists():
        save_random_model(folder, hidden_size=1536, intermediate_size=8960)
    return str(folder)


def save_random_model(folder: Path, **sizes: int) -> None:
    import transformers

    shape = {"num_attention_heads": 12, "num_key_value_heads": 2, **sizes}
    shape["head_dim"] = shape["hidden_size"] // shape["num_attention_heads"]
    config = transformers.AutoConfig.from_pretrained(SMALL_MODEL, **shape)
    config.initializer_range = 0.02
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
