"""Write a plan as `min_cut_information`, under PyTorch's keys, for the tools that read those.

Views are not among the nodes, and a candidate is saved if the plan runs it only once. The further
key `acsolve` holds a graph file with the whole schedule, which PyTorch's keys cannot express.
"""

import json
import re
from dataclasses import replace
from typing import Any

import msgspec

from acsolve.analysis import candidates, op_names
from acsolve.core.files import write_atomically
from acsolve.core.graph import Graph, Recorded
from acsolve.core.simulate import simulate
from acsolve.core.solution import Solution
from acsolve.formats.text import PathLike
from acsolve.formats.trace.min_cut import NODES, ORDER, OWN_KEY
from acsolve.solvers.solve import budget_range


def write_min_cut_information(path: PathLike, graph: Graph, solution: Solution) -> None:
    """`acsolve.load(path)` gives `graph` back, with the solution's plan as its recorded one."""
    write_atomically(path, min_cut_information(graph, solution).encode() + b"\n")


def min_cut_information(graph: Graph, solution: Solution) -> str:
    recorded = as_recorded(graph, solution)
    items, names = recorded.candidates, op_names(graph)
    nodes, node_of = _nodes(graph)
    for place, item in enumerate(items):
        nodes[names[item.op]]["is_recomputable_candidate"] = True
        nodes[names[item.op]]["recomputable_candidate_info"] = {
            "recomputable_node_idx": place,
            "memory": item.size,
            "runtime": item.runtime,
            "is_saved": item.saved,
            "is_recomputed": not item.saved,
        }
    edges = [(source, name) for name, node in nodes.items() for source in node["input_arguments"]]
    low, high = _range(graph)
    own = replace(graph, recorded=recorded)
    document = {
        "Joint Graph Size": len(nodes),
        "Joint Graph Edges": {"Total": len(edges), "Edges": edges},
        NODES: nodes,
        ORDER: [names[item.op] for item in items],
        "Expected Runtime": sum(item.runtime for item in items if item.saved),
        "Knapsack Saved Nodes": [place for place, item in enumerate(items) if item.saved],
        "Knapsack Recomputed Nodes": [place for place, item in enumerate(items) if not item.saved],
        "Absolute Memories": [item.size for item in items],
        "Knapsack Input Memories": [item.size / (high - low or 1) for item in items],
        "Knapsack Input Runtimes": [item.runtime for item in items],
        "Min Cut Solution Saved Values": [node_of[b] for b in _saved(graph, recorded)],
        "Memory Budget": recorded.budget,
        "Min Activation Size (GB)": low / 1e9,
        "Max Activation Size (GB)": high / 1e9,
        "Saved Values Activation Size (GB)": (solution.saved_bytes or 0) / 1e9,
        OWN_KEY: msgspec.to_builtins(own.document()),
    }
    return json.dumps(document)


def as_recorded(graph: Graph, solution: Solution) -> Recorded:
    """The solution in the terms of a knapsack: a candidate is saved if it runs only once."""
    schedule, (low, high) = solution.require(), _range(graph)
    budget = None
    if solution.kind == "budget" and solution.limit_bytes is not None and high > low:
        budget = round((solution.limit_bytes - low) / (high - low), 6)
    return Recorded(f"acsolve {solution.solver}", schedule, candidates(graph, schedule), budget)


def _range(graph: Graph) -> tuple[int, int]:
    return (0, 0) if graph.boundary is None else budget_range(graph)


def _saved(graph: Graph, recorded: Recorded) -> list[int]:
    """PyTorch counts the inputs that backward reads among the saved values."""
    if graph.boundary is None:
        return []
    backward = recorded.schedule[recorded.schedule.index(graph.boundary) + 1 :]
    inputs = {b for op in backward for b in graph.ops[op].reads if graph.producer[b] is None}
    return sorted(inputs | simulate(graph, recorded.schedule).saved)


def _nodes(graph: Graph) -> tuple[dict[str, dict[str, Any]], dict[int, str]]:
    """The graph as FX has it, with no views; and for each buffer, its node."""
    nodes: dict[str, dict[str, Any]] = {}
    node_of: dict[int, str] = {}
    names = op_names(graph)
    taken = set(names)

    def add(name: str, target: str, inputs: list[str], shape: str = "[]", source: str = "") -> None:
        file, _, line = source.rpartition(":")
        nodes[name] = {
            "index": len(nodes),
            "name": name,
            "is_recomputable_candidate": False,
            "target": target,
            "shape": shape,
            "input_arguments": list(dict.fromkeys(inputs)),
            "stack_trace": f'  File "{file}", line {line}\n' if line.isdecimal() else source,
        }

    def add_buffer(index: int, parent: str | None = None) -> None:
        buffer = graph.buffers[index]
        name = node_of[index] = f"{buffer.name}#b{index}" if buffer.name in taken else buffer.name
        taken.add(name)
        target, inputs = ("<built-in function getitem>", [parent]) if parent else (name, [])
        add(name, target, inputs, _shape(buffer.type))

    for index, producer in enumerate(graph.producer):
        if producer in (None, graph.boundary):
            add_buffer(index)
    for place, op in enumerate(graph.ops[: -1 if graph.partial else None]):
        if place != graph.boundary:
            shape = _shape(graph.buffers[op.writes[0]].type) if len(op.writes) == 1 else "[]"
            add(names[place], op.target, [node_of[b] for b in op.reads], shape, op.source)
            for index in op.writes:
                if len(op.writes) == 1:
                    node_of[index] = names[place]
                else:
                    add_buffer(index, names[place])
    results = () if graph.boundary is None else graph.ops[graph.boundary].reads
    kept = (index for index, buffer in enumerate(graph.buffers) if buffer.kept)
    add(
        "output#" if "output" in nodes else "output",
        "output",
        [node_of[b] for b in (*results, *kept)],
    )
    return nodes, node_of


def _shape(type: str) -> str:
    sizes = re.search(r"\[.*?\]", type)
    return f"torch.Size({sizes[0]})" if sizes else "[]"
