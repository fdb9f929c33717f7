"""Write docs/reference.md from the docstrings, the commands' parser and the comments in conf/.

python -m experiments.reference

It reads signatures from the source, so the page is the same under any version of Python or torch.
"""

import argparse
import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

import acsolve
from acsolve import analysis, cli
from acsolve.core.roofline import PRESETS
from acsolve.solvers import builtin
from acsolve.trials import help
from acsolve.trials.locations import CONF
from acsolve.trials.rivals import RIVALS

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"

# Each name is under `acsolve`. Whatever else is in `acsolve.__all__` goes into the first section.
SECTIONS = {
    "Training": "enable disable compile explain verify pytorch.check.verify.Verification fit "
    "pytorch.fit.search.Fit declare_scratch",
    "Errors": "AcsolveError BudgetError InputError ScheduleError PlanWarning "
    "formats.trace.records.TraceWarning",
    "Graphs and plans": "capture capture_all load load_all Graph Op Buffer core.graph.Recorded "
    "Link Transfer Schedule schedule_from_saved simulate core.simulate.Simulation "
    "core.simulate.Lifetime solve Solution Status",
    "Writing a solver": "solvers.Solver solvers.Problem solvers.Answer solvers.get solvers.names "
    "solvers.conformance.check solvers.conformance.ConformanceError "
    "solvers.conformance.graphs.chain_graph corpus.names corpus.graph corpus.cases corpus.Case",
    "Knapsacks": "knapsack solvers.packing.Choice solvers.packing.KnapsackSolver "
    "solvers.packing.Items solvers.packing.Packing pytorch.knapsack_adapter.ExactKnapsack "
    "formats.knapsack_instances.read_instance",
    "Analyses": " ".join(f"analysis.{name}" for name in analysis.__all__)
    + " pytorch.rebuild.rebuild formats.trace.write.write_min_cut_information",
    "Records": "trials.read trials.record.Record trials.record.Predicted trials.record.Measured "
    "trials.record.StoredPlan trials.models.build trials.models.workload.Workload",
    "Costs": "core.roofline.Roofline",
}


def page() -> str:
    sections = {title: names.split() for title, names in SECTIONS.items()}
    placed = {name for names in sections.values() for name in names}
    sections["Training"] += [name for name in acsolve.__all__ if name not in placed]
    parts = {
        title: [part for name in names for part in _entry(name)]
        for title, names in sections.items()
    }
    parts["Analyses"].insert(0, _prose(inspect.getdoc(analysis)))
    parts["Costs"] += ["### Presets", _presets()]
    parts |= {"Solvers": _solvers(), "Commands": _commands(), "The runner": _runner()}
    blocks = [
        "# Reference",
        "Made from the code by `python -m experiments.reference`.",
        " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in parts),
    ]
    for title, section in parts.items():
        blocks += [f"## {title}", *section]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _entry(name: str) -> Iterator[str]:
    yield f"### `acsolve.{name}`"
    module, _, attribute = f"acsolve.{name}".rpartition(".")
    value = getattr(import_module(module), attribute)
    if not value.__module__.startswith("acsolve"):
        yield f"An alias of `{value}`."
        return
    node, lines = _definition(value.__module__, value.__name__)
    if isinstance(node, ast.FunctionDef):
        yield f"`{_signature(node)}`"
    yield _prose(ast.get_docstring(node))
    if isinstance(node, ast.ClassDef):
        yield _table(("Field", "Type", "Default", "Meaning"), _fields(node, lines))
        yield _table(("Member", "Meaning"), _members(node))


@cache
def _source(module: str) -> tuple[ast.Module, list[str]]:
    text = inspect.getsource(import_module(module))
    return ast.parse(text), text.splitlines()


def _definition(module: str, name: str) -> tuple[ast.FunctionDef | ast.ClassDef, list[str]]:
    tree, lines = _source(module)
    return [node for node in tree.body if getattr(node, "name", "") == name][-1], lines


def _signature(node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    return f"{node.name}({arguments})" + (
        f" -> {ast.unparse(node.returns)}" if node.returns else ""
    )


def _fields(node: ast.ClassDef, lines: list[str]) -> Iterator[Sequence[str]]:
    """A field's meaning is the comment beside it, or else the one above it."""
    for field in node.body:
        if isinstance(field, ast.AnnAssign):
            name, kind = ast.unparse(field.target), ast.unparse(field.annotation)
        elif isinstance(field, ast.Assign):
            name, kind = ast.unparse(field.targets[0]), ""
        else:
            continue
        default = field.value
        if isinstance(default, ast.Call) and ast.unparse(default.func) == "field":
            default = next((k.value for k in default.keywords if k.arg == "default"), None)
        meaning = lines[field.end_lineno - 1].partition("  # ")[2]
        above = field.lineno - 2
        while (line := lines[above].strip()).startswith("# "):
            meaning, above = f"{line[2:]} {meaning}".strip(), above - 1
        if not name.startswith("_"):
            yield _code(name), _code(kind), _code(ast.unparse(default) if default else ""), meaning


def _members(node: ast.ClassDef) -> Iterator[Sequence[str]]:
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            is_property = any("property" in ast.unparse(d) for d in member.decorator_list)
            name = member.name if is_property else _signature(member)
            yield _code(name), " ".join((ast.get_docstring(member) or "").split())


def _prose(docstring: str | None) -> str:
    """An indented paragraph is already Markdown's code, and `Args:` becomes a table."""
    paragraphs = (docstring or "").split("\n\n")
    for index, text in enumerate(paragraphs):
        if text.startswith("Args:\n"):
            listed = inspect.cleandoc(text).partition("\n")[2]
            paragraphs[index] = _table(("Argument", "Meaning"), _terms(listed))
    return "\n\n".join(paragraphs)


def _terms(text: str) -> Iterator[tuple[str, str]]:
    """From lines of `name: meaning`, which indented lines continue."""
    for row in re.split(r"\n(?=\S)", text):
        name, _, meaning = " ".join(row.split()).partition(": ")
        yield _code(name), meaning


def _presets() -> str:
    def row(name: str) -> Sequence[str]:
        card = PRESETS[name]
        half = card.half_flops_per_second or card.flops_per_second
        rates = (card.flops_per_second, half, card.bytes_per_second)
        return _code(name), *(f"{r / 1e9:,g}" for r in rates), f"{card.launch_seconds * 1e6:g}"

    header = ("Preset", "float32 GFLOP/s", "16-bit GFLOP/s", "GB/s", "Launch, µs")
    return _table(header, map(row, PRESETS))


def _solvers() -> Iterator[str]:
    for file in sorted(Path(builtin.__path__[0]).glob("[a-z]*.py")):
        module = f"{builtin.__name__}.{file.stem}"
        node, lines = _definition(module, file.stem.capitalize())
        limits = " or a ".join(map(_code, acsolve.solvers.get(file.stem).limits))
        yield f"### `{file.stem}`"
        summary, _, details = (ast.get_docstring(_source(module)[0]) or "").partition("\n\n")
        about, _, listed = (ast.get_docstring(node) or "").partition("\n\n")
        yield from (summary, f"{about} It plans for a {limits}.".strip(), details)
        meanings = dict(_terms(listed)) if listed else {}
        options = (
            (name, kind, default, meanings.get(name, comment))
            for name, kind, default, comment in _fields(node, lines)
            if "ClassVar" not in kind
        )
        yield _table(("Option", "Type", "Default", "Meaning"), options)


def _commands() -> Iterator[str]:
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"### `acsolve {name}`"
        yield f"{parser.description[0].upper()}{parser.description[1:]}."
        rows = [
            (_code(_usage(action)), (action.help or "").replace("%%", "%"))
            for action in parser._actions
            if action.dest != "help"
        ]
        yield _table(("Argument", "Meaning"), rows)


def _usage(action: argparse.Action) -> str:
    value = action.metavar or ",".join(action.choices or ()) or action.dest.upper()
    value = {0: "", "?": f"[{value}]", "+": f"{value}..."}.get(action.nargs, value)
    return " ".join([*action.option_strings, value]).strip()


def _runner() -> Iterator[str]:
    def keys(file: Path) -> list[Sequence[str]]:
        return [(_code(f"{k}={v}"), text) for k, v, text in help._keys(file) if k != "name"]

    def choices(group: str) -> str:
        files = sorted((CONF / group).rglob("*.yaml"))
        return ", ".join(
            _code(f.relative_to(CONF / group).with_suffix("").as_posix()) for f in files
        )

    yield "These are the keys of `python -m acsolve.run`, with their defaults."
    yield _table(("Key", "Meaning"), keys(CONF / "config.yaml"))
    yield _table(("Group", "Choices"), ((_code(name), choices(name)) for name in help._GROUPS))
    yield "A solver's or a rival's option is set as in `solver.seed=1`. The rivals have these:"
    rows = ((_code(name), *row) for name in RIVALS for row in keys(CONF / f"solver/{name}.yaml"))
    yield _table(("Rival", "Option", "Meaning"), rows)


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns with nothing in them are left out."""
    rows = list(rows)
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = (
        "| " + " | ".join(row[index].replace("|", r"\|") for index in used) + " |"
        for row in (header, ["---"] * len(header), *rows)
    )
    return "\n".join(lines) if rows else ""


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
