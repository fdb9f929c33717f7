"""The files that release 0.1.0 wrote open whole, and the examples of its manual run unchanged."""

import gzip
import json
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

import msgspec
import pytest
import torch
import torch._functorch.config

import acsolve
from acsolve.cli import main
from acsolve.pytorch.costs.store import Store
from acsolve.solvers.conformance import check
from acsolve.trials import record
from tests.formats.samples import log

RELEASE = Path(__file__).parent / "0.1.0"
(RECORD,) = RELEASE.glob("runs/*.json")
(GRAPH,) = RELEASE.glob("runs/graphs/*.gz")
PAGES = dict(
    re.findall(r"## (\S+)\n(.*?)(?=\n## |\Z)", (RELEASE / "examples.txt").read_text(), re.S)
)

pytestmark = pytest.mark.filterwarnings("error::acsolve.formats.trace.records.TraceWarning")


def assert_holds(read, stored):
    """Later releases may add keys, and must keep every value."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


def test_a_record_and_its_graph_open_whole_and_the_plan_scores_the_same():
    trial, graph = record.load(RECORD), acsolve.load(GRAPH)
    assert_holds(msgspec.to_builtins(trial), json.loads(RECORD.read_text()))
    assert_holds(
        msgspec.to_builtins(graph), json.loads(gzip.decompress(GRAPH.read_bytes()))["graph"]
    )
    run = acsolve.simulate(graph, trial.plans[0].schedule)
    assert (run.peak_bytes, run.saved_bytes) == (34_342_417, 27_751_437)


def test_a_score_of_corpus_1_opens_though_the_corpus_has_changed(tmp_path, capsys):
    (stored,) = RELEASE.glob("scores/*.json")
    assert_holds(msgspec.to_builtins(record.load(stored)), json.loads(stored.read_text()))
    assert main(["explain", str(stored), "--html", str(tmp_path / "page.html")]) == 0
    assert "vgg16" in capsys.readouterr().out


def test_a_store_of_kernels_figures_opens_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    (stored,), cpu = RELEASE.glob("cache/*.json"), torch.device("cpu")
    shutil.copy(stored, Store("scratch", cpu).path)  # its name depends on the machine
    assert Store("scratch", cpu).figures == json.loads(stored.read_text())["figures"]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASE / "runs", "first")
    # The small log has no plan at the peak that this page asks for.
    Path("trace").write_bytes(GRAPH.read_bytes() if "formats" in page else log().encode())
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))  # for pickle
    layer = torch.nn.Linear(4, 4)
    names = vars(module)
    names |= {"acsolve": acsolve, "model": lambda x: layer(x).sum(), "batch": torch.ones(2, 4)}
    with torch._functorch.config.patch(  # an example sets these
        activation_memory_budget=1.0, activation_memory_budget_solver="dp"
    ):
        for example in re.findall(r"```python\n(.*?)```", PAGES[page], re.S):
            exec(example, names)
    for solver in filter(None, map(names.get, ("Earliest", "Prefix"))):
        check(solver(), seeds=range(2))
