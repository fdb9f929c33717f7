"""Each engine of distributed training, on two gloo processes, beside itself without acsolve."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ENGINES = ("ddp", "fsdp2", "fsdp2 that stays gathered", "fsdp2 in float64", "tensor parallel")
ENGINES += ("pipeline", "zero 2", "zero 3")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank saw. One pair of processes serves every test, since imports take longest."""
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    logs = [folder / f"{rank}.log" for rank in "01"]
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.ranks", rank, folder / "store", *ENGINES],
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=log.open("w"),
        )
        for rank, log in zip("01", logs, strict=True)
    ]
    try:
        outputs = [rank.communicate(timeout=600)[0] for rank in started]
    finally:
        for rank in started:
            rank.kill()
    assert [x.returncode for x in started] == [0, 0], [log.read_text()[-3000:] for log in logs]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_each_engine_gives_its_own_losses_and_gradients_within_the_limit(ranks):
    for engine in ENGINES:
        first, second = (rank[engine] for rank in ranks)
        for seen in (first, second):
            (losses, right), (calls, right_calls) = seen["losses"], seen["collectives"]
            assert losses == pytest.approx(right, rel=1e-5) and seen["error"] < 1e-5, engine
            assert seen["used"] <= 1, engine
            # ZeRO-3 gathers inside a block, so every rank runs every block again.
            assert calls == (first["collectives"][0] if engine == "zero 3" else right_calls), engine
        assert first["extra_cost"] > 0, engine
        if engine not in ("tensor parallel", "zero 3"):  # the second rank has the lighter load
            assert second["extra_cost"] < first["extra_cost"] / 2, engine
    for losses, right in (rank["example"] for rank in ranks):
        assert losses == pytest.approx(right, rel=1e-5)
    assert all("ZeRO-3" in rank["refusal"] for rank in ranks)
