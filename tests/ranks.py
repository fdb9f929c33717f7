"""Run a module as the two ranks of a gloo group, on this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
ENVIRONMENT |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}


def launch(module, folder, *arguments):
    """What the function that the module `serve`s has returned on each rank."""
    logs = {rank: folder / f"{rank}.log" for rank in "01"}
    started = [
        subprocess.Popen(
            [sys.executable, "-m", module, folder, *arguments],
            cwd=Path(__file__).parents[1],
            env=os.environ | ENVIRONMENT | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=log.open("w"),
            stderr=subprocess.STDOUT,
        )
        for rank, log in logs.items()
    ]
    try:
        codes = [rank.wait(timeout=600) for rank in started]
    finally:
        for rank in started:
            rank.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs.values())
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in logs]


def serve(function):
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(function(*sys.argv[2:])))
    dist.destroy_process_group()
