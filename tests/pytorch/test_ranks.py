"""DDP, FSDP2 and collectives in the graph, on two real processes whose batches differ in size."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_ranks_with_plans_of_their_own_train_like_eager(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.pytorch.ranks"]
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = [
        subprocess.Popen(
            [*command, str(rank), tmp_path / "store"],
            cwd=Path(__file__).parents[2],
            env=os.environ | loopback,
            stdout=subprocess.PIPE,
            stderr=log.open("w"),
        )
        for rank, log in enumerate(logs)
    ]
    try:
        outputs = [rank.communicate(timeout=600)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], [log.read_text()[-3000:] for log in logs]
    (large, errors), (small, others) = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert len(errors) == 3 and max(*errors.values(), *others.values()) < 1e-5
    for name in large:
        for seen in (large[name], small[name]):
            assert seen["error"] < 1e-5, name
            assert seen["same_collectives"] and seen["within_cap"] and seen["extra_cost"] > 0, name
