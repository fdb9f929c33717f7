"""Sort records into what may be compared: one workload on one machine, by entry."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from acsolve.core.budget import Limit
from acsolve.core.errors import InputError
from acsolve.core.solution import Status
from acsolve.report.series import choose, grouped
from acsolve.trials.config import solver_defaults
from acsolve.trials.record import Record
from acsolve.trials.rivals import RIVALS

_WORKLOAD_KEYS = ("model", "graph", "index", "rank", "backend", "autocast", "threads")
_ENTRY_KEYS = ("solver", "effort", "time_limit", "offload", "offload_bandwidth")
_MODEL_ONLY_KEYS = ("cost", "chunk", "offload_to")  # an entry's too, unless it plans a stored graph
_BUSY = 1.2

Settings = dict[str, str]  # a key that is not set has an empty value


@dataclass(frozen=True)
class Row:
    record: Record
    machine: str
    workload: str  # the model, with whatever sets it apart from others of its name
    entry: str  # the solver, likewise
    seed: str = ""  # its seeds, if they set it apart from other trials of its entry

    @property
    def kind(self) -> str:
        """The kind of its limit. A record gives `memory` as the peak that it leaves to the step."""
        return self.record.limit.partition("=")[0].replace("memory", "peak")

    @property
    def limit(self) -> Limit:
        """The limit as it was asked for, since a record's label is rounded."""
        asked = {key: self.record.config.get(key) for key in ("budget", "peak", "memory")}
        if all(amount is None for amount in asked.values()):
            asked = {self.kind or "budget": self.record.limit.partition("=")[2] or 1}
        try:
            return Limit.parse(**asked)
        except (InputError, TypeError):
            return Limit("peak")

    @property
    def is_rival(self) -> bool:
        return self.record.solver in RIVALS

    @property
    def gap(self) -> float | None:
        """How much of the step's cost the plan may lose against the best one, at most."""
        predicted = self.record.predicted
        if predicted.extra_cost is None or predicted.lower_bound is None:
            return None
        return predicted.extra_cost - predicted.lower_bound

    @property
    def peak_error(self) -> float | None:
        predicted, measured = self.record.predicted.peak_bytes, self.record.measured.peak_bytes
        return predicted / measured - 1 if predicted and measured else None

    @property
    def over_cap(self) -> bool:
        cap, peak = self.record.predicted.limit_bytes, self.record.measured.peak_bytes
        return self.kind == "peak" and cap is not None and peak is not None and peak > cap


@dataclass(frozen=True)
class Comparison:
    rows: tuple[Row, ...]
    machines: dict[str, str]  # from the label in each row, which is empty if there is only one
    entries: tuple[str, ...]  # in the order of a legend

    @classmethod
    def of(cls, named: Mapping[str, Record], series: Sequence[str] = ()) -> "Comparison":
        """`series` picks, orders and renames the entries: see `choose`."""
        records = list(named.values())
        found = sorted(set(map(_machine, records)))
        labels = {m: f"machine {n}" if found[1:] else "" for n, m in enumerate(found, start=1)}
        workloads = _labels(records, lambda record: record.model, _workload_settings)
        contents = _labels(records, lambda r: str(_workload_settings(r)), _content_settings)
        workloads = [f"{a} {b}".strip() for a, b in zip(workloads, contents, strict=True)]
        entries = _labels(records, lambda record: record.solver, _entry_settings)
        seeds = _labels(records, lambda record: record.solver, _seed_settings)
        rows = []
        for record, workload, entry, seed in zip(records, workloads, entries, seeds, strict=True):
            machine = labels[_machine(record)]
            workload = f"{record.model} {workload}".strip() + (machine and f" on {machine}")
            rows.append(Row(record, machine, workload, f"{record.solver} {entry}".strip(), seed))
        rows.sort(key=lambda row: (not row.is_rival, _naturally(row.entry)))
        shown = choose((row.entry for row in rows), series)
        order = tuple(shown.values())
        rows = [replace(row, entry=shown[row.entry]) for row in rows if row.entry in shown]
        rows.sort(key=lambda row: _place(row, order))
        used = {row.machine for row in rows}
        return cls(tuple(rows), {label: m for m, label in labels.items() if label in used}, order)

    def notes(self) -> list[str]:
        """What a reader must know before comparing any two figures."""
        stale = sum(row.record.overcounts_flops for row in self.rows)
        note = f"An earlier method counted too many FLOPs in {stale} per-layer trials: sweep again."
        return self._machine_notes() + self.time_notes() + [note] * bool(stale)

    def time_notes(self) -> list[str]:
        steps = [row.record.measured for row in self.rows if not row.record.hardware.gpu]
        waited = sum((s.step_seconds or 0) > _BUSY * (s.cpu_seconds or math.inf) for s in steps)
        busy = (
            f"The machine was busy: in {waited} of the trials a step took over {_BUSY} times "
            "its processor time. That disturbs processor time too, so do not rank them by time."
        )
        return [busy] if waited else []

    def _machine_notes(self) -> list[str]:
        if len(self.machines) == 1:
            return [f"{len(self.rows)} trials on {next(iter(self.machines.values()))}."]
        return [
            f"These {len(self.rows)} trials ran on different hardware or versions, "
            "which every table and figure keeps apart.",
            *(f"{label}: {machine}." for label, machine in self.machines.items()),
        ]


def contenders(rows: Sequence[Row]) -> list[Row]:
    """Leave out an entry that takes no limit of some kind. One that declines a case has lost it."""
    able = {(row.entry, row.kind) for row in rows if row.record.status != Status.UNSUPPORTED}
    return [row for row in rows if (row.entry, row.kind) in able]


def _machine(record: Record) -> str:
    versions = (f"{name} {record.versions.get(name, '?')}" for name in ("torch", "acsolve"))
    return f"{record.hardware}; {', '.join(versions)}"


def _labels(
    records: list[Record], name: Callable[[Record], str], settings: Callable[[Record], Settings]
) -> list[str]:
    """For each record, its value of each key that differs among the records of its name."""
    differing = {}
    for base, namesakes in grouped(records, name).items():
        pairs = {pair for record in namesakes for pair in settings(record).items()}
        values = grouped(pairs, lambda pair: pair[0])
        differing[base] = {key for key in values if len(values[key]) > 1}
        # One of a model's own keys, which only some of its records set, tells them apart too.
        optional = values.keys() - {"threads", "content", *_MODEL_ONLY_KEYS}
        differing[base] |= {key for r in namesakes for key in optional - settings(r).keys()}
    return [
        " ".join(f"{k}={v}" for k, v in settings(r).items() if v and k in differing[name(r)])
        for r in records
    ]


def _workload_settings(record: Record) -> Settings:
    settings = _flat(record.config, _WORKLOAD_KEYS)
    del settings["threads"]  # what counts is the number that PyTorch used, if it ran
    return settings | ({"threads": str(record.hardware.threads)} if record.hardware.threads else {})


def _content_settings(record: Record) -> Settings:
    """Tells apart the graphs that one path has held."""
    return {"content": record.graph_digest[:6]} if record.graph_digest else {}


def _entry_settings(record: Record) -> Settings:
    """An option that is newer than a record was at its default, and a seed is not a setting."""
    solver = solver_defaults(record.solver) | record.config.get("solver", {})
    config = record.config | {"solver": {k: v for k, v in solver.items() if k != "seed"}}
    on_model = not (config.get("graph") or config.get("corpus"))
    settings = _flat(config, (*_ENTRY_KEYS, *_MODEL_ONLY_KEYS * on_model))
    return {key: value for key, value in settings.items() if key != "solver"}


def _seed_settings(record: Record) -> Settings:
    solver = record.config.get("solver", {})
    return {"seed": str(record.config.get("seed", 0)), "solver.seed": str(solver.get("seed", 0))}


def _flat(config: Mapping[str, Any], keys: Sequence[str]) -> Settings:
    flat: dict[str, object] = {}
    for key in keys:
        if isinstance(value := config.get(key), dict):
            flat |= {key if inner == "name" else inner: v for inner, v in value.items()}
        else:
            flat[key] = value
    return {key: "" if value is None else str(value) for key, value in flat.items()}


def _naturally(text: str) -> str:
    """A key by which digits sort as numbers, so that layers=4 comes before layers=16."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text)


def _place(row: Row, entries: tuple[str, ...]) -> tuple[Any, ...]:
    amount = (row.limit.size or 0, row.limit.fraction or 0)
    entry = entries.index(row.entry)
    return (row.machine, _naturally(row.workload), entry, row.kind, amount, _naturally(row.seed))
