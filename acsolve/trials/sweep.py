"""What acsolve adds to Hydra: solvers with no config file, and checks before a sweep starts."""

import glob
import itertools
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from acsolve.core.errors import InputError
from acsolve.formats import load
from acsolve.solvers import registry
from acsolve.trials import config, runner
from acsolve.trials.locations import CONF
from acsolve.trials.rivals import RIVALS

_SWEEP_FLAGS = ("-m", "--multirun")
_GRAPH_KEYS = ("graph", "index", "rank")
_PATH_KEYS = ("out", "graph", "model.path", "offload_to")


def register_solvers(arguments: Sequence[str]) -> None:
    """Give each solver that has no file a config: its name, and the defaults of its fields."""
    words = set(re.findall(r"[\w-]+", " ".join(arguments)))
    for name in registry.names():
        if not (CONF / "solver" / f"{name}.yaml").exists():
            # Only a plugin that is asked for is imported, so a broken one harms no other run.
            fields = config.plain_options(name) if name in words else {}
            ConfigStore.instance().store(name, fields | {"name": name}, group="solver")


def run_hydra(name: str, job: Callable[[DictConfig], None], arguments: Sequence[str]) -> None:
    """Run `job` as a Hydra program with the config `conf/NAME.yaml`, and raise its errors."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or else Hydra would print them, and exit
    sys.argv[1:] = arguments
    hydra.main(str(CONF), name, version_base="1.3")(job)()


def tidy(arguments: Sequence[str]) -> list[str]:
    """The command line as Hydra needs it. Among other things, it refuses `-m` between overrides."""
    words = [_as_option(_quote_path(word)) for word in arguments]
    if not {"-c", "--cfg"} & set(words):
        words = _with_graphs_listed(words)
    flags = [word for word in words if word in _SWEEP_FLAGS]
    return flags[:1] + [word for word in words if word not in _SWEEP_FLAGS]


def _as_option(argument: str) -> str:
    """Hydra would refuse a whole sweep if one of its solvers lacked the option."""
    return f"++{argument}" if argument.startswith("solver.") else argument


def _quote_path(argument: str) -> str:
    """Hydra's grammar refuses ordinary paths, such as those with accents or brackets."""
    key, _, value = argument.partition("=")
    if key in _PATH_KEYS and value:
        try:
            OverridesParser.create().parse_overrides([argument])
        except HydraException:
            return f"{key}={quoted(Path(value).expanduser())}"
    return argument


def quoted(path: str | Path) -> str:
    """A path as the value of an override."""
    return QuotedString(str(path), Quote.single).with_quotes()


def _with_graphs_listed(words: list[str]) -> list[str]:
    """Turn a glob or a folder in `graph=` into a sweep over the graphs that it stands for."""
    given = {key: word for word in words if (key := word.partition("=")[0]) in _GRAPH_KEYS}
    axes = listed_values(given.values())
    paths = axes.get("graph", [None])
    if not all(isinstance(path, str) and "${" not in path for path in paths):
        return words
    files = [file for path in paths for file in _matches(path)]
    more = []
    if axes.get("index", [None]) == [None]:
        ranks = axes.get("rank", [None])
        if len(files) == len(ranks) == 1 and (count := _traced_count(files[0], ranks[0])) > 1:
            more = ["-m", f"index=range({count})"]
        else:
            files = [file for path in files for file in _graph_files(path)]
    # The trials of an earlier run have left copies of their graphs in `out`.
    out = listed_values(w for w in words if w.startswith("out=")).get("out", [config.Options().out])
    files = [
        file for file in files if file in paths or not _is_in(file, f"{out[0]}/graphs")
    ] or files
    if files != paths:
        more += ["-m"] * (len(files) > len(paths)) + [f"graph={','.join(map(quoted, files))}"]
        words = [word for word in words if word != given["graph"]]
    return words + more


def _is_in(path: str, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).expanduser().resolve())


def _matches(pattern: str) -> list[str]:
    path = Path(pattern).expanduser()
    if path.exists() or glob.escape(pattern) == pattern:
        return [pattern]
    if found := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207, it may be absolute
        return found
    raise InputError(f"graph={pattern} matches no file")


@cache
def _in_folder(path: str) -> list[load.Entry]:
    folder = Path(path).expanduser()
    return load.entries(folder) if folder.is_dir() else []


def _graph_files(path: str) -> list[str]:
    """The files of a folder, if each of its several graphs is a file. Any other path stays."""
    places = [entry.where for entry in _in_folder(path)]
    return places if len(places) > 1 and all(Path(p).is_file() for p in places) else [path]


def _traced_count(path: str, rank: int | None) -> int:
    """How many graphs a trace's folder has for that rank, or for its only one."""
    found = [entry for entry in _in_folder(path) if rank in (None, entry.rank or 0)]
    is_trace = _graph_files(path) == [path]
    return len(found) if is_trace and len({entry.rank or 0 for entry in found}) == 1 else 0


def without_foreign_options(solver: dict[str, Any]) -> dict[str, Any]:
    """In a job: a solver's config, less the options that are meant for others in its sweep."""
    foreign = set(JobRuntime().get("options")) & solver.keys()
    if foreign:
        foreign -= config.solver_options(solver["name"]).keys()
    return {key: value for key, value in solver.items() if key not in foreign}


def one_line(error: Exception) -> str:
    """Hydra's errors run to many lines."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if group == "hydra/launcher" and (extra := name.split("_")[0]) in ("joblib", "submitit"):
            return f"this launcher needs the package hydra-{extra}-launcher: pip install it"
        return f"unknown {group} {name!r}: choose from {', '.join(error.options)}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    if hasattr(error, "override"):
        return f"cannot parse {error.override!r}: write key=value, and quote an unusual value"
    if unknown := re.match(r"Could not override '(.*?)'", lines[0]):
        return f"unknown key {unknown[1]!r}: --help lists the keys"
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", lines[0]):
        return f"{ambiguous[1]} lists several values: add -m to sweep over them"
    return lines[0]


class SweepCallback(Callback):
    """Tells each job when its sweep began and how long it is. Launchers copy `JobRuntime`."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        axes = _axes(config)
        try:
            _check_limits(axes)
            JobRuntime().set("options", _shared_options(axes))
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)  # Hydra turns any other exception of a callback into a warning
        JobRuntime().set("began", runner.now())
        JobRuntime().set("jobs", math.prod(map(len, axes.values())))

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        runner.time_together()
        print(f"For tables and figures: acsolve report {shlex.quote(str(config.out))}")


def _axes(sweep: DictConfig) -> dict[str, list[Any]]:
    named = sweep.hydra.sweeper.get("params") or {}
    lines = [*(f"{key}={values}" for key, values in named.items()), *sweep.hydra.overrides.task]
    return listed_values(lines, GlobalHydra.instance().config_loader())


def listed_values(
    overrides: Iterable[str], loader: ConfigLoader | None = None
) -> dict[str, list[Any]]:
    """For each key, the values that it is given. `solver=glob(d*)` needs the `loader`."""
    values = {}
    for item in OverridesParser.create(loader).parse_overrides(list(overrides)):
        if not item.is_interval_sweep():
            listed = item.sweep_iterator() if item.is_discrete_sweep() else [item.value()]
            values[item.key_or_group] = [
                v.text if isinstance(v, QuotedString) else v for v in listed
            ]
    return values


def _shared_options(axes: dict[str, list[Any]]) -> list[str]:
    """The solvers' options that a sweep over several solvers sets. Each must be one of theirs."""
    solvers = axes.get("solver", [])
    options = [key.split(".")[1] for key in axes if key.startswith("solver.")]
    if len(solvers) < 2:
        return []
    if options and set(solvers) <= {*registry.names(), *RIVALS}:
        for option in options:
            if not any(option in config.solver_options(name) for name in solvers):
                raise InputError(f"none of {', '.join(solvers)} has the option {option!r}")
    return options


def _check_limits(axes: dict[str, list[Any]]) -> None:
    """A slip in the last budget of a sweep should not wait until all the others have run."""
    values = (axes.get(key, [None]) for key in ("limit", "budget", "peak", "memory"))
    for keys in itertools.product(*values):
        if "${" not in str(keys):
            config.limit_keys(*keys)
