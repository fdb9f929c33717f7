"""The memory that a device can still give this process."""

import re
from pathlib import Path

import torch

from acsolve.core.errors import InputError

# Kept back for what no tensor accounts for: on a card the kernels that CUDA loads as they are
# first used, and on a host the compiler and Python's own objects.
_CARD_MARGIN = 512 * 2**20
_HOST_MARGIN = 0.1

# For each version of cgroups: its folder, the limit, the use, and the cache that it can drop.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device) -> int:
    """Beyond what the process holds now."""
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.empty_cache()
        return max(0, torch.cuda.mem_get_info(device)[0] - _CARD_MARGIN)
    if device.type == "cpu" and Path("/proc/meminfo").exists():
        return int((1 - _HOST_MARGIN) * host_free_bytes())
    raise InputError(f"memory='auto' needs a CUDA card or Linux: give a size for {device} here")


def host_free_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has, and what each control group around the process allows."""
    free = [1024 * _figure(root / "proc/meminfo", "MemAvailable:")]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, used, cache = _CGROUPS[controller]
        # A container sees its own group at the top, and none of those that lead to it.
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / level.relative_to("/")
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                held = int((folder / used).read_text()) - _figure(folder / "memory.stat", cache)
                free.append(int(most) - held)
    return max(0, min(free))


def _figure(path: Path, key: str) -> int:
    match = re.search(rf"^{key}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0
