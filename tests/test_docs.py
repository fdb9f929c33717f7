"""The manual's samples run as they stand, its links resolve, and its reference is current.

A page's blocks run in order, in one namespace and an empty folder. A Python block that starts with
`# NAME.py` is also saved as that file. A shell command is run if it is quick, and else only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path
from types import ModuleType

import hydra
import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

import acsolve
from acsolve import Status, cli
from acsolve.solvers.conformance import check
from acsolve.solvers.conformance.graphs import chain_graph
from acsolve.trials import config, sweep
from acsolve.trials.locations import CONF
from experiments import reference

ROOT = Path(__file__).parents[1]
MANUAL = sorted(set((ROOT / "docs").glob("*.md")) - {reference.PAGE})
LINKED = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/*.md")])
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)
# These need no model, and take seconds.
QUICK = re.compile(r"step\.json|--graphs vgg16 |^acsolve report first ")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def samples(monkeypatch, tmp_path):
    def run(page, languages=None, until=None):
        monkeypatch.setitem(sys.modules, "samples", module := ModuleType("samples"))  # for pickle
        if page.name == "README.md":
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

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    yield run
    sys.modules.pop("mine", None)


def shell(line):
    words = shlex.split(line, comments=True)
    while words and re.match(r"[A-Z_]+=", words[0]):
        del words[0]
    match words:
        case ["acsolve", *arguments] if QUICK.search(line):
            python("-m", "acsolve.cli", *arguments)
        case ["python", *arguments] if QUICK.search(line):
            python(*arguments)
        case ["acsolve", *arguments]:
            cli._parser().parse_args(arguments)
        case ["python", "-m", "acsolve.run", *arguments]:
            compose_trials(arguments)
        case ["python", "-m", script, *arguments]:
            module = import_module(script)
            if hasattr(module, "__path__"):
                module = import_module(f"{script}.__main__")
            if hasattr(module, "Config"):
                OmegaConf.structured(module.Config).merge_with_dotlist(arguments)
        case ["make", *arguments]:
            targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.M)
            assert {word for word in arguments if "=" not in word} <= set(targets)
        case ["python" | "torchrun", *arguments]:
            (script,) = (word for word in arguments if word.endswith(".py"))
            assert script == "train.py" or (ROOT / script).exists()  # the first is the reader's
        case ["pip", "install", *arguments]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            extras = re.findall(r"[\w-]+", " ".join(re.findall(r"\[(.*?)]", line)))
            assert set(extras) <= set(project["optional-dependencies"])
        case [] | [".ci/run"]:
            pass
        case _:
            pytest.fail(f"nothing checks the command {line!r}")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def compose_trials(arguments):
    """Compose a command of the runner's, and check its first trial and its last as it would."""
    overrides = [word for word in sweep.tidy(arguments) if word != "-m"]
    sweep.register_solvers(overrides)
    parsed = OverridesParser.create().parse_overrides(overrides)
    assert "-m" in arguments or not any(item.is_sweep_override() for item in parsed)
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        loader = hydra.core.global_hydra.GlobalHydra.instance().config_loader()
        for place in (0, -1):
            chosen = [
                f"{item.get_key_element()}={list(item.sweep_string_iterator())[place]}"
                if item.is_sweep_override()
                else item.input_line
                for item in parsed
            ]
            composed = loader.load_configuration("config", chosen, RunMode.MULTIRUN)
            keys = OmegaConf.to_container(composed)
            keys = {key: value for key, value in keys.items() if key != "hydra"}
            if "-m" in arguments:  # a sweep drops the options that are for its other solvers
                own = {"name", *config.solver_options(keys["solver"]["name"])}
                keys["solver"] = {k: v for k, v in keys["solver"].items() if k in own}
            config.parse(OmegaConf.to_container(OmegaConf.create(keys), resolve=True))


@pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=name_of)
def test_every_block_runs(samples, page):
    samples(page)


@pytest.mark.parametrize(
    "line",
    [
        "acsolve bench anneal --quickest --out scores",
        "python -m acsolve.run bugdet=0.5",
        "python -m acsolve.run solver=dp,milp",
        "python -m acsolve.run -m solver=dp,nothing",
        "python -m experiments.papers folder=DIR",
        "make nothing",
    ],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises(Exception, match=r"quickest|bugdet|-m|nothing|folder"):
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
