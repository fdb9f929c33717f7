"""The manual's samples run as they stand, its links resolve, and its reference is current.

A page's blocks run in order, in one namespace and an empty folder. A Python block that starts with
`# NAME.py` is also saved as that file. Every shell line runs, and only two kinds are changed for
it: `pip install .` installs into that folder with no dependencies, and `make` gets `--dry-run`.
"""

import json
import logging.config
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch

import acsolve
from acsolve import Status, cli, run
from acsolve.solvers.conformance import check
from acsolve.solvers.conformance.graphs import chain_graph
from acsolve.trials import runner
from experiments import reference, tables

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted(set((ROOT / "docs").glob("*.md")) - {reference.PAGE})
LINKED = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/*.md")])
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)
SITE = Path("installed")
FAILURES = ("crashed", "invalid", "out_of_memory", "timeout")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """An empty one, in which the commands run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(logging.config, "dictConfig", id)  # Hydra would silence every logger
    monkeypatch.setattr(runner, "_worker", worker := runner.Worker())
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        yield tmp_path
    worker.stop()
    sys.modules.pop("mine", None)


@pytest.fixture
def samples(monkeypatch, folder):
    def run(page, languages=None, until=None):
        monkeypatch.setitem(sys.modules, "samples", module := ModuleType("samples"))  # for pickle
        if page == README:
            module.model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
        for language, code in BLOCK.findall(page.read_text("utf-8")):
            if languages and language not in languages:
                continue
            if language == "python":
                if file := re.match(r"# (\w+\.py)\n", code):
                    Path(file[1]).write_text(code, "utf-8")
                exec(compile(code, f"<a block of {page.name}>", "exec"), vars(module))
            elif language == "sh":
                for line in code.replace("\\\n", " ").splitlines():
                    shell(line)
            elif language == "toml":
                assert tomllib.loads(code)
            else:
                assert language == "text", f"nothing checks a block of {language!r}"
            if until and hasattr(module, until):
                break
        return module

    return run


def shell(line):
    """Commands share this process where they can, so that they import and capture only once."""
    words, settings = shlex.split(line, comments=True), {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        name, _, settings[name] = words.pop(0).partition("=")
    is_alone = settings or "joblib" in line  # whose processes would outlive the command
    match words:
        case ["pip", "install", "."]:
            install()
        case ["make", *arguments]:
            process("make", "--dry-run", "--directory", ROOT, *arguments)
        case ["acsolve", *arguments] if is_alone:
            process(sys.executable, "-m", "acsolve.cli", *arguments, **settings)
        case ["acsolve", *arguments]:
            here(lambda: sys.exit(cli.main()), arguments)
        case ["python", "-m", "acsolve.run", *arguments] if SITE.exists():
            done = process(sys.executable, *words[1:], PYTHONPATH=str(SITE.resolve()), **settings)
            assert not done.stderr
        case ["python", "-m", "acsolve.run", *arguments] if not is_alone:
            here(run.main, arguments)
        case ["python", "-m", script, *arguments] if not is_alone:
            here(lambda: runpy.run_module(script, run_name="__main__", alter_sys=True), arguments)
        case ["python", *arguments]:
            process(sys.executable, *arguments, **settings)
        case _:
            assert not words, f"nothing runs the command {line!r}"
    # A sweep and a benchmark exit with 0, whatever their trials did.
    for record in records():
        assert record["status"] not in FAILURES, record["reason"]
        assert record["measured"]["gradients_match"] is not False


def here(main, arguments):
    with mock.patch.object(sys, "argv", ["acsolve", *arguments]):
        try:
            main()
        except SystemExit as end:
            assert not end.code, f"{shlex.join(arguments)} exits with {end.code}"


def process(*words, **settings):
    done = subprocess.run(words, env=os.environ | settings, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    return done


def install():
    """Build the wheel and install it. The runner's commands then use that copy."""
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    process(sys.executable, "-m", "pip", "install", *offline, "--target", SITE, ROOT)
    for file in (ROOT / "acsolve").rglob("*.*"):
        assert "__pycache__" in file.parts or (SITE / file.relative_to(ROOT)).is_file()
    shown = process(SITE / "bin/acsolve", "--version", PYTHONPATH=str(SITE)).stdout
    assert shown == f"acsolve {acsolve.__version__}\n"


def records():
    found = (json.loads(file.read_text("utf-8")) for file in Path().rglob("*.json"))
    return [each for each in found if each.get("kind") == "acsolve.trial"]


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_every_block_runs(samples, page):
    samples(page)
    if page.name == "sweeps.md":  # an argument that the command adds reaches the user's function
        own = {(x["config"]["model"].get("layers"), x["ops"]) for x in records() if is_mlp_plan(x)}
        assert dict(own)[3] > dict(own)[None]


def is_mlp_plan(record):
    return record["model"].startswith("mlp.build") and record["ops"]


def test_the_readme_runs_and_its_main_job_compares_with_eager_and_pytorch(samples, capsys):
    samples(README)
    shown = capsys.readouterr().out
    assert all(row in shown for row in ("no recomputation", "PyTorch budget=0.5", "plan"))
    (record,) = (each for each in records() if each["solver"] == "milp")
    assert (record["format"], record["status"]) == (1, "optimal")
    assert record["measured"]["gradient_error"] < 1e-6 < record["measured"]["step_seconds"]
    assert [seen["measured"]["timed_with"] for seen in (record, *record["references"])] == [2] * 3
    # PyPI's wheel leaves the build, such as "+cu130", out of its version.
    assert record["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])


BROKEN = """
import dataclasses

@dataclasses.dataclass(frozen=True)
class Broken:
    limits = ("peak",)

    def solve(self, problem):
        raise KeyError("no luck")
"""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("acsolve bench anneal --quickest --out scores", "exits with 2"),
        ("python -m acsolve.run bugdet=0.5", "exits with 2"),
        ("acsolve bench mine:Broken --graphs vgg16 --levels loose --out scores", "no luck"),
        ("python -m experiments.papers.binomial folder=DIR", "folder"),
        ("make nothing", "nothing"),
        ("pip install something", "nothing runs"),
    ],
)
def test_a_wrong_command_is_noticed(folder, line, cause):
    Path("mine.py").write_text(BROKEN)
    with pytest.raises(AssertionError, match=cause):
        shell(line)


def test_the_peak_solver_conforms_and_lowers_a_peak(samples):
    page = samples(ROOT / "docs/solvers.md", languages=["python"], until="Again")
    assert page.again.peak_bytes < page.plain.peak_bytes
    solver = page.Again()
    check(solver, seeds=range(2, 4))  # the page itself checks the first two
    graph = chain_graph(1, layers=12)
    solution = acsolve.solve(graph, peak=0.8, solver=solver)
    assert solution.peak_bytes <= solution.limit_bytes and solution.extra_cost > 0
    assert acsolve.solve(graph, budget=0.5, solver=solver).status is Status.UNSUPPORTED


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", LINKED, ids=name_of)
def test_every_link_resolves(page):
    broken = []
    for link in re.findall(r"]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").splitlines()) for page in MANUAL) < 1600


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text("utf-8") == reference.page()
    assert is_current, "run python -m experiments.reference"


def test_the_reference_names_every_public_name_and_field():
    sections = reference.PAGE.read_text("utf-8").split("\n### ")
    entries = {text.split("`")[1]: text for text in sections if text.startswith("`")}
    assert {f"acsolve.{name}" for name in acsolve.__all__} <= set(entries)
    for kind in (acsolve.Buffer, acsolve.Op, acsolve.Graph):
        named = re.findall(r"^\| `(\w+)`", entries[f"acsolve.{kind.__name__}"], re.M)
        assert set(kind.__dataclass_fields__) <= set(named)
