"""Kernels' measured figures, kept on disk for each device, PyTorch version and thread count.

A file is JSON with `format`, `setting` and `figures`, from a kernel's signature to nanoseconds or
bytes. A timing's key starts with `in turns: `; one without that was of a warm cache, and is
measured again, as are the figures of a file that cannot be read.
"""

import contextlib
import hashlib
import os
import platform
from pathlib import Path
from typing import Any

import msgspec
import torch

from acsolve.core.files import write_atomically

FORMAT_VERSION = 1


class _File(msgspec.Struct):
    format: int
    setting: str
    figures: dict[str, int]


class Store:
    def __init__(self, quantity: str, device: torch.device) -> None:
        self.setting = _setting(device)
        digest = hashlib.sha256(self.setting.encode()).hexdigest()[:16]
        self.path = _folder() / f"{quantity}-v{FORMAT_VERSION}-{digest}.json"
        self.figures = self._read()

    def add(self, figures: dict[str, int]) -> None:
        self.figures = self._read() | self.figures | figures
        document = _File(FORMAT_VERSION, self.setting, self.figures)
        with contextlib.suppress(OSError):  # a read-only home only costs time
            write_atomically(self.path, msgspec.json.encode(document))

    def _read(self) -> dict[str, int]:
        try:
            return msgspec.json.decode(self.path.read_text("utf-8-sig"), type=_File).figures
        except (OSError, ValueError, msgspec.DecodeError):
            return {}


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("ACSOLVE_CACHE_DIR") or Path(caches, "acsolve"))


def _setting(device: torch.device) -> str:
    """All that a figure depends on besides the kernel. A card's are of a "warm", second call."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        cudnn: Any = torch.backends.cudnn
        precisions = (torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision)
        options = (
            f"warm, float32 as {' and '.join(precisions)}, "
            f"cuDNN {cudnn.enabled}, benchmark {cudnn.benchmark}, "
            f"deterministic {torch.are_deterministic_algorithms_enabled()}"
        )
    else:
        name = f"{platform.node()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        options = f"{torch.get_num_threads()} threads, oneDNN {torch.backends.mkldnn.enabled}"
    return f"{name}, {options}, torch {torch.__version__}"
