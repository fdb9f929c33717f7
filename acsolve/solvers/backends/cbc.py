"""COIN-OR's CBC, through PuLP. It works in floating point, so it gets only small coefficients.

A constraint with large ones is split into 12-bit digits with integer carries, and each answer is
checked in integers.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.backends.program import Assignment, IntegerProgram, Terms

BASE = 2**12  # the largest coefficient of a row, so that no tolerance adds up to a whole unit
RESOLUTION = 2**20  # the widest range of an objective that it is trusted to tell apart

_NODES = 50_000  # of branch and bound, at effort 1
_OPTIONS = ["-ratio", "0", "-allow", "0", "-integerTolerance", "1e-9", "-threads", "0"]


def minimise(
    program: IntegerProgram, objective: Terms, hint: Sequence[int], allowance: Allowance
) -> Assignment:
    import pulp

    problem = pulp.LpProblem("acsolve")
    variables = [
        problem.add_variable(f"v{index:07}", low, high, pulp.LpInteger)
        for index, (low, high) in enumerate(program.domains)
    ]

    def total(terms: Terms, scale: float = 1) -> Any:
        return pulp.LpAffineExpression([(variables[v], c / scale) for v, c in terms.items()])

    largest = max(map(abs, objective.values()), default=1)
    problem.setObjective(total(objective, max(1, largest / RESOLUTION)))
    for row in program.rows:
        problem += total(row.terms) == row.most if row.equal else total(row.terms) <= row.most
    status, found = _run(problem, allowance)
    if status not in (Status.OPTIMAL, Status.FEASIBLE):
        return Assignment(status)
    # A variable that is in no row is not in the file either.
    return Assignment(status, [round(found.get(v.name, v.lowBound)) for v in variables])


def _run(problem: Any, allowance: Allowance) -> tuple[Status, dict[str, float]]:
    """PuLP's own `solve` would leave CBC running, and its files behind, after a Ctrl-C."""
    import pulp

    cbc = pulp.COIN_CMD(path=pulp.PULP_CBC_CMD.pulp_cbc_path)
    if allowance.seconds is None:
        limit = ["-maxNodes", str(min(round(_NODES * allowance.effort), 2**31 - 1))]
    else:
        limit = ["-timeMode", "elapsed", "-seconds", f"{max(allowance.seconds, 0.01):.3f}"]
    with TemporaryDirectory() as folder:
        model, answer = Path(folder, "model.mps"), Path(folder, "answer.txt")
        variables, names, rows, _ = problem.writeMPS(str(model), rename=True)
        command = [cbc.path, model, *limit, *_OPTIONS, "-solve", "-solution", answer]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if not answer.exists():
            return Status.UNKNOWN, {}
        verdict, values, *_, quality = cbc.readsol_MPS(answer, problem, variables, names, rows)
    if verdict == pulp.LpStatusInfeasible:
        return Status.INFEASIBLE, {}
    # The verdict is "Optimal" after a time-out too. Only the quality tells.
    statuses = {
        pulp.LpSolutionOptimal: Status.OPTIMAL,
        pulp.LpSolutionIntegerFeasible: Status.FEASIBLE,
    }
    return statuses.get(quality, Status.UNKNOWN), values
