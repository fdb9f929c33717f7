"""Every solver on the same real model graphs: extra cost, gap to the bound, and solve time."""

import sys
import time
from dataclasses import dataclass, field, replace

import acsolve
from acsolve import Graph, Solution
from acsolve.core.budget import format_bytes
from acsolve.solvers import registry
from acsolve.trials.models import build
from experiments.papers.harness import command
from experiments.papers.instances import layer_chain
from experiments.tables import table, write

HEADER = ["Solver", "Status", "Peak", "Extra cost", "Gap to the bound", "Solve time"]


@dataclass
class Config:
    models: list[str] = field(default_factory=lambda: ["vit", "llama", "resnet"])
    solvers: list[str] = field(default_factory=registry.names)
    peak: float = 0.5
    efforts: dict[str, float] = field(default_factory=lambda: {"moccasin": 0.25})  # else 1


def largest_graph(model: str) -> Graph:
    workload = build(model, device="meta")
    graphs = acsolve.capture_all(workload.model, *workload.inputs)
    return max(graphs, key=lambda graph: len(graph.ops))


def line(plan: Solution, bound: float, seconds: float) -> list[str]:
    figures = ["", "", ""]
    if plan.extra_cost is not None and plan.peak_bytes is not None:
        gap = 100 * (plan.extra_cost - bound)
        figures = [format_bytes(plan.peak_bytes), f"{plan.extra_cost:.2%}", f"{gap:.2f}"]
    elif plan.lowest_bytes is not None:
        figures[0] = f"lowest {format_bytes(plan.lowest_bytes)}"
    return [f"`{plan.solver}`", plan.status, *figures, f"{seconds:.2f} s"]


def section(model: str, config: Config) -> str:
    graph, plans = largest_graph(model), []
    for solver in config.solvers:
        fresh = replace(
            graph, name=solver
        )  # or it would find the last solver's minimum cuts cached
        start = time.process_time()
        plan = acsolve.solve(
            fresh, peak=config.peak, solver=solver, effort=config.efforts.get(solver, 1)
        )
        plans.append((plan, time.process_time() - start))
        print(model, *line(plan, plan.lower_bound, plans[-1][1]), flush=True)
    bound = max(plan.lower_bound for plan, _ in plans)
    plans.sort(key=lambda run: (run[0].extra_cost is None, run[0].extra_cost))
    cap = format_bytes(max(plan.limit_bytes or 0 for plan, _ in plans))
    return (
        f"## {model}\n\n{len(graph.ops)} ops, a cap of {cap}, and a bound of {bound:.2%}.\n\n"
        + table(HEADER, (line(plan, bound, seconds) for plan, seconds in plans))
    )


def run(config: Config) -> bool:
    for solver in config.solvers:  # loads back ends and kernels before anything is timed
        acsolve.solve(layer_chain(6), peak=0.7, solver=solver, effort=0.1)
    lowered = "".join(f", `{name}` at {effort:g}" for name, effort in config.efforts.items())
    intro = (
        f"The bundled models at their default sizes, capped at {config.peak:.0%} of the peak with "
        f"no recomputation, at effort 1{lowered}. "
        "Costs and peaks are predictions, by the CPU roofline and `simulate`. The bound holds for "
        "all schedules, and the gap is in percentage points of the step. `optimal` holds within "
        "the [solver's own class of schedules](../docs/sweeps.md#published-methods). "
        "Times are processor time, and "
        "include the bound. A solver for `budget` meets the cap through a search over budgets."
    )
    title, made_by = "Every solver on the same graphs", "python -m experiments.papers.all_solvers"
    sections = []
    for model in config.models:  # written as it grows, since a model takes minutes
        sections.append(section(model, config))
        write("all_solvers", title, " ".join([made_by, *sys.argv[1:]]), intro, *sections)
    return True


if __name__ == "__main__":
    command(Config, run)
