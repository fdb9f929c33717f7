"""The keys of `conf/config.yaml`, checked before anything runs."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from omegaconf import OmegaConf

from acsolve import corpus
from acsolve.core.budget import Amount, Limit
from acsolve.core.errors import InputError
from acsolve.core.roofline import Roofline
from acsolve.planning.options import Offload
from acsolve.solvers import registry
from acsolve.solvers.protocol import Solver, check_choice
from acsolve.trials.locations import CONF
from acsolve.trials.rivals import RIVALS, UNBUDGETED, recipe_of

_OFFLOAD_KEYS = ("offload", "offload_to", "offload_bandwidth")

_Count = Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(gt=0, lt=1e12)]


class Options(Struct, frozen=True):
    """How to run a trial. These leave its result, and so its name, as they are."""

    out: str = "results/runs"
    force: bool = False
    timeout: _Positive | None = None
    compare: bool | Literal["auto"] = "auto"
    interleave: bool = True


class Trial(Struct, frozen=True, forbid_unknown_fields=True):
    """What to plan and measure. Keys that cannot matter to it are at their defaults."""

    solver: dict[str, Any]
    model: dict[str, Any] = {}
    cost: dict[str, Any] = {}
    budget: int | float | str | None = None
    peak: int | float | str | None = None
    chunk: bool | int | str = "auto"
    effort: _Positive = 1.0
    time_limit: _Positive | None = None
    graph: str | None = None
    index: int | None = None
    rank: int | None = None
    backend: str = "aot_eager"
    device: str = "auto"
    autocast: bool = False
    threads: _Count | None = None
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    measure: bool = True
    repeats: _Count = 5
    memory: int | str | None = None
    offload: int | str | None = None
    offload_to: str | None = None
    offload_bandwidth: int | float | str | None = None
    corpus: str = ""  # the benchmark's name for its graph: of the corpus, or else in `graph`

    @property
    def model_name(self) -> str:
        if self.graph and not self.corpus:
            return Path(self.graph).name
        return self.corpus or str(self.model.get("name", "model"))

    @property
    def solver_name(self) -> str:
        return str(self.solver.get("name"))

    @property
    def limit(self) -> Limit | None:
        if self.solver_name in UNBUDGETED:
            return None
        return Limit.parse(self.budget, self.peak, self.memory)

    def make_solver(self) -> str | Solver:
        """The solver's name or, if it has options, the solver."""
        options = {key: value for key, value in self.solver.items() if key != "name"}
        return registry.get(self.solver_name, **options) if options else self.solver_name

    def make_cost(self) -> str | Roofline:
        if set(self.cost) <= {"name"}:
            return str(self.cost.get("name", "roofline"))
        try:
            return msgspec.convert(self.cost, Roofline)
        except msgspec.ValidationError as error:
            raise InputError(f"cost is not a roofline: {error}") from None

    def make_offload(self) -> Offload | None:
        """A sweep over `offload=null,8GiB` may give the other two keys once, for both."""
        if self.offload is None:
            return None
        folder = self.offload_to and Path(self.offload_to).expanduser()
        return Offload.parse(self.offload, folder and str(folder), self.offload_bandwidth)

    def problem(self) -> dict[str, Any]:
        """The keywords for `acsolve.compile`. Without `memory`, `acsolve.solve` takes them too."""
        keys = ("budget", "peak", "effort", "time_limit", *["memory"] * (self.memory is not None))
        return {key: getattr(self, key) for key in keys} | {"solver": self.make_solver()}

    def as_rival(self, name: str, budget: Amount | None = None) -> "Trial":
        rival = replace(self, solver={"name": name}, budget=budget, peak=None, memory=None)
        return _without_idle_keys(rival)

    def name(self) -> str:
        """Readable, then a digest of every key, of the graph file and of a solver's own file."""
        # Keys at their defaults are left out, so that a new key renames no old record.
        blank = msgspec.to_builtins(Trial({}))
        keys = {key: v for key, v in msgspec.to_builtins(self).items() if v != blank[key]}
        limit = self.limit and (self.limit.kind, self.limit.size, str(self.limit.fraction))
        keys |= {"budget": None, "peak": None, "limit": limit} | (
            {"memory": True} if self.memory else {}
        )
        if self.graph:
            keys["graph"] = _content_digest(Path(self.graph).expanduser())
        elif self.corpus:
            keys["corpus"] = _content_digest(corpus.graph_path(self.corpus))
        if source := registry.source_of(self.solver_name):
            keys["source"] = _content_digest(source)
        digest = hashlib.sha256(msgspec.json.encode(keys, order="sorted")).hexdigest()[:10]
        words = (self.model_name, self.solver_name, str(self.limit or ""), digest)
        safe = (re.sub(r"[^\w.]+", "_", w.replace(" ", ""), flags=re.ASCII)[-40:] for w in words)
        return "-".join(word.lstrip(".") for word in safe if word)


def parse(config: Mapping[str, Any]) -> tuple[Trial, Options]:
    keys = dict(config)
    for path in ("graph", "out", "offload_to"):  # Hydra reads out=2025 as a number
        if isinstance(keys.get(path), int | float):
            keys[path] = str(keys[path])
    keys |= limit_keys(keys.pop("limit", None), *map(keys.get, ("budget", "peak", "memory")))
    how = {key: keys.pop(key) for key in Options.__struct_fields__ if key in keys}
    trial, options = _convert(keys, Trial), _convert(how, Options)
    _check(trial)
    return _without_idle_keys(trial), options


def limit_keys(
    limit: Any = None, budget: Any = None, peak: Any = None, memory: Any = None
) -> dict[str, Any]:
    """`budget`, `peak` and `memory`, checked, from whichever of the four keys was given."""
    keys = {"budget": budget, "peak": peak, "memory": memory}
    given = any(value is not None for value in keys.values())
    if limit is not None:
        kind, _, amount = str(limit).partition(":")
        if given:
            raise InputError(
                f"limit={limit} is set already: give only one of budget, peak, memory, limit"
            )
        if kind not in keys or not amount:
            raise InputError(f"limit={limit} must look like budget:0.5, peak:12GiB or memory:24GiB")
        keys[kind] = amount
    elif not given:
        keys["budget"] = 0.5
    if (parsed := Limit.parse(**keys)).whole and parsed.size is None:
        raise InputError("a trial must be repeatable, so give memory a size in place of auto")
    return keys


@cache
def solver_defaults(name: str) -> dict[str, Any]:
    """The options in the config file of a built-in solver or a rival. A plugin has none there."""
    file = {path.stem: path for path in (CONF / "solver").glob("*.yaml")}.get(name)
    keys: Any = OmegaConf.to_container(OmegaConf.load(file)) if file else {}
    return {key: value for key, value in keys.items() if key != "name"}


def solver_options(name: str) -> dict[str, Any]:
    """Each option of a solver, a plugin or a rival, with its default.

    A plugin's field called `name` is not one, since a config has the solver's name under that key.
    """
    if name in RIVALS:
        return solver_defaults(name)
    solver: Any = registry.get(name)
    fields = dataclasses.fields(solver) if dataclasses.is_dataclass(solver) else ()
    return {f.name: getattr(solver, f.name) for f in fields if f.init and f.name != "name"}


def plain_options(name: str) -> dict[str, Any]:
    """Those of `solver_options` whose defaults a config can hold."""
    options = solver_options(name).items()
    return {k: v for k, v in options if v is None or type(v) in (bool, int, float, str)}


def _convert(keys: dict[str, Any], kind: type[Any]) -> Any:
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).replace("`", "").partition(" - at $.")
        given = f"{key}={keys[key]!r} is not valid" if key in keys else "bad configuration"
        raise InputError(f"{given}: {cause[0].lower()}{cause[1:]}") from None


def _check(trial: Trial) -> None:
    check_choice("backend", trial.backend, ("aot_eager", "inductor"))
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", trial.device):
        raise InputError(f"unknown device {trial.device!r}: choose from auto, cpu, cuda, cuda:N")
    forced = type(trial.chunk) is int and trial.chunk > 0
    if not (forced or trial.chunk == "auto" or trial.chunk is False):
        raise InputError(f"chunk={trial.chunk!r} must be auto, false or a number of chunks")
    if trial.graph and trial.memory is not None:
        raise InputError("memory needs a model: give a stored graph a peak")
    if trial.graph and forced:
        raise InputError(f"chunk={trial.chunk} needs a model: a stored graph cannot be chunked")
    if trial.solver_name not in RIVALS:
        _check_options(trial)
        if trial.make_offload() and trial.budget is not None:
            raise InputError("offload needs peak= or memory=, and not a budget")
    else:
        recipe_of(trial.solver)
    trial.make_cost()


def _check_options(trial: Trial) -> None:
    try:
        registry.get(trial.make_solver())
    except InputError:
        name = trial.solver_name
        own = solver_options(name)
        if unknown := sorted(trial.solver.keys() - {"name", *own}):
            has = f"it has {', '.join(own)}" if own else "it has none"
            raise InputError(f"solver {name!r} has no option {unknown[0]!r}: {has}") from None
        raise


def _without_idle_keys(trial: Trial) -> Trial:
    """A sweep over keys that mean nothing to an entry then runs it once, not many times."""
    idle = ["index", "rank"]
    if trial.graph:
        trial = replace(trial, measure=False)
        idle = ["model", "cost", "chunk", "backend", "device", "autocast", "threads", "seed"]
        idle += ["offload_to"]
    if trial.offload is None or trial.solver_name in RIVALS:
        idle += _OFFLOAD_KEYS
    if not trial.measure:
        idle += ["repeats"]
    if trial.solver_name in RIVALS:
        idle += ["cost", "chunk", "effort", "time_limit"]
    if trial.solver_name in UNBUDGETED:
        idle += ["budget", "peak", "memory"]
    blank = Trial({})
    return replace(trial, **{key: getattr(blank, key) for key in idle})


def _content_digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return digest.hexdigest()
