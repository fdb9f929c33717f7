"""What a benchmark runs: the solvers, as the command line names them, and the cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from hydra.errors import HydraException
from msgspec.structs import replace

from acsolve import corpus
from acsolve.core.errors import InputError
from acsolve.corpus import Case
from acsolve.solvers import registry
from acsolve.solvers.allowance import check_work
from acsolve.solvers.protocol import check_choice
from acsolve.trials.config import Trial, plain_options, solver_options
from acsolve.trials.rivals import RIVALS
from acsolve.trials.sweep import listed_values

QUICK_GRAPHS = 6
QUICK_SHARE = 0.75  # of the graphs, the smallest first, over which those are spread

# Options that every solver has. A plugin's own field of the same name takes the place of one.
_WORK: dict[str, Any] = {"effort": 1.0, "time_limit": None}


@dataclass(frozen=True)
class Entry:
    """A solver with its options: one line of the leaderboard, whatever its number of seeds."""

    name: str  # the solver's, with the options that are not at their defaults
    runs: tuple[Trial, ...]  # one for each seed, with no case yet

    @classmethod
    def parse(cls, text: str, seeds: int = 1) -> "Entry":
        """From `anneal` or `anneal:effort=4,seed=1`. A seed that is named is the only one."""
        solver, _, listed = text.partition(":")
        if solver in RIVALS:
            raise InputError(
                f"{solver} is a rival, not a solver: run it with python -m acsolve.run"
            )
        own, given = solver_options(solver), _options(listed)
        defaults = _WORK | own
        for key in given:
            check_choice(f"option of {solver}", key, defaults)
        # Even the default seed sets an entry apart from the one that runs under several.
        shown = (k for k in sorted(given) if given[k] != defaults[k] or (k == "seed" and seeds > 1))
        options = plain_options(solver) | {key: given[key] for key in given if key in own}
        effort, time_limit = (v if k in own else given.get(k, v) for k, v in _WORK.items())
        check_work(effort, time_limit)
        registry.get(solver, **options)
        seeded = "seed" in options and "seed" not in given and seeds > 1
        runs = (
            Trial(
                solver={"name": solver} | options | seed,
                effort=float(effort),
                time_limit=time_limit and float(time_limit),
                measure=False,
            )
            for seed in ([{"seed": number} for number in range(seeds)] if seeded else [{}])
        )
        return cls(" ".join([solver, *(f"{key}={given[key]}" for key in shown)]), tuple(runs))

    def trials(self, case: Case) -> list[Trial]:
        return [replace(run, corpus=case.graph, peak=f"{case.limit}B") for run in self.runs]


def quick_graphs() -> list[str]:
    """The graphs of `--quick`, which are fixed for a version of the corpus."""
    names = corpus.names()
    last = round(QUICK_SHARE * (len(names) - 1))
    places = {round(last * step / (QUICK_GRAPHS - 1)) for step in range(QUICK_GRAPHS)}
    return [names[place] for place in sorted(places)]


def select_cases(graphs: Sequence[str] = (), levels: Sequence[str] = ()) -> list[Case]:
    """The cases of the graphs with these names or globs, at these levels. None means all."""
    names = corpus.names()
    for level in levels:
        check_choice("level", level, corpus.LEVELS)
    for pattern in graphs:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"no graph matches {pattern!r}: choose from {', '.join(names)}")
    chosen = (name for name in names if any(fnmatchcase(name, p) for p in graphs or ["*"]))
    cases = (case for name in chosen for case in corpus.cases(name))
    return [case for case in cases if case.level in (levels or corpus.LEVELS)]


def _options(listed: str) -> dict[str, Any]:
    """Values are read as the runner reads them: `4` is a number, and `null` is None."""
    try:
        options = listed_values(listed.split(",") if listed else [])
    except HydraException:
        raise InputError(
            f"cannot parse the options {listed!r}: write key=value,key=value"
        ) from None
    if swept := [key for key, values in options.items() if len(values) != 1]:
        raise InputError(f"give {swept[0]} one value, and name the solver again for another")
    return {key: value for key, (value,) in options.items()}
