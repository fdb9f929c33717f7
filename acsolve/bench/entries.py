"""The solvers that a benchmark runs, as the command line names them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from msgspec.structs import replace

from acsolve.core.errors import InputError
from acsolve.corpus import Case
from acsolve.solvers import registry
from acsolve.solvers.allowance import check_work
from acsolve.solvers.protocol import check_choice
from acsolve.trials.config import Trial, plain_options, solver_options
from acsolve.trials.rivals import RIVALS
from acsolve.trials.scoring import PARTITIONER
from acsolve.trials.sweep import listed_values

# A name or `module:Class`, and then any options after a colon.
_ENTRY = re.compile(r"([^:]*(?::[^\W\d]\w*(?=:|$))?)(?::(.*))?", re.DOTALL)

# Options that every solver has. A plugin's own field of the same name takes the place of one.
_WORK: dict[str, Any] = {"effort": 1.0, "time_limit": None}


@dataclass(frozen=True)
class Entry:
    """A solver with its options: one line of the leaderboard, whatever its number of seeds."""

    name: str  # the solver's, with the options that are not at their defaults
    runs: tuple[Trial, ...]  # one for each seed, with no case yet

    @classmethod
    def parse(cls, text: str, seeds: int = 1) -> "Entry":
        """From `anneal`, `anneal:effort=4,seed=1` or `module:Class:key=value`.

        A seed that is named is the only one.
        """
        parts = _ENTRY.fullmatch(text)
        assert parts is not None
        solver, listed = parts[1], parts[2] or ""
        if text == PARTITIONER:
            return cls(text, (Trial(solver={"name": text}, measure=False),))
        if text.partition(":")[0] in registry.names():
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

    def trials(self, case: Case, file: Path | None = None) -> list[Trial]:
        """`file` holds the graph, unless that is of the corpus."""
        graph, peak = str(file) if file else None, f"{case.limit}B"
        return [replace(run, corpus=case.graph, graph=graph, peak=peak) for run in self.runs]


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
