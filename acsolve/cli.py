"""The `acsolve` command: `explain` for a graph, `fit` for a model, `report` and `bench`."""

import argparse
import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from acsolve import __version__
from acsolve.core.errors import AcsolveError, BudgetError, InputError
from acsolve.core.roofline import PRESETS
from acsolve.report.cells import printable

NO_PLAN, BAD_INPUT, INTERRUPTED = 1, 2, 130

_SERIES = "show only these solvers, in this order; 'NAME as TITLE' renames one"


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Only help lists the solvers, since that imports every plugin."""
        command = self.prog.split()[-1]
        if command not in ("explain", "bench"):
            return super().format_help()
        from acsolve.trials import help

        return f"{super().format_help()}\n{help.solvers('' if command == 'bench' else None)}\n"

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may be beyond the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            words = sys.argv[1:] if arguments is None else arguments
            line = argparse.Namespace(command=shlex.join(["acsolve", *words]))
            options = _parser().parse_args(words, line)
            options.run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush it
    except (AcsolveError, OSError) as error:
        _tell("error", error)
        return NO_PLAN if isinstance(error, BudgetError) else BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="acsolve", description="To run trials, see python -m acsolve.run --help.")
    parser.add_argument("--version", action="version", version=f"acsolve {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{explain,fit,report,bench}")

    about = "show where a graph's memory goes, and plan it"
    explain = commands.add_parser("explain", help=about, description=about)
    explain.set_defaults(run=_explain)
    add = explain.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="a graph file, a trace or its folder, or a trial record",
    )
    add("--html", type=Path, nargs="?", const=Path("explain.html"), metavar="PAGE",
        help="also write one page that works offline (default: explain.html)")  # fmt: skip
    add("--list", action="store_true", help="list the graphs in FILE")
    add("--index", type=int, help="which of several graphs, counted within a rank")
    add("--rank", type=int, help="which rank of a distributed job")
    add("--budget", help="limit the bytes saved for backward: 0.3, 30%%, 800MB")
    add("--peak", help="limit the peak: 12GiB, 0.4, or min")
    add("--solver", help="one of those below (default: auto, or dp for a bare knapsack)")
    add("--cost", default="roofline", help="for a trace: roofline, flops, cpu, a100 or h100")
    add("--effort", type=float, default=1.0, help="scales the solver's work")
    add("--time-limit", type=float, metavar="SECONDS", help="lets the solver use all of this time")
    add(
        "--min-cut-information",
        type=Path,
        metavar="JSON",
        help="write the plan in PyTorch's format",
    )

    about = "predict whether a job fits a card, or the largest that does, with no card or weights"
    fit = commands.add_parser("fit", help=about, description=about)
    fit.set_defaults(run=_fit)
    add = fit.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with a config.json")
    add("--memory", required=True, help="all that training may hold on a card, such as 24GiB")
    add("--length", type=int, help="find the largest batch at this length (default: 2048)")
    add("--batch", type=int, help="find the largest length at this batch, which is for each card; "
        "with --length, show what that job takes")  # fmt: skip
    add("--gpus", type=int, default=1, metavar="N", help="shard over this many cards, with FSDP2")
    add("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"),
        help="of the weights and activations (default: bfloat16)")  # fmt: skip
    add("--optimizer", default="adamw",
        help="adamw (the default), adamw-fused, adafactor, sgd, sgd-momentum or none")  # fmt: skip
    add("--attention", choices=("sdpa", "flash", "eager"),
        help="the model's attn_implementation (default: what transformers picks)")  # fmt: skip
    add("--gpu", default="h100", choices=PRESETS, help="the roofline that prices the extra time")
    add("--lora", type=int, metavar="RANK", help="train only adapters, on every linear layer")
    add("--lora-targets", metavar="NAMES", help="adapt only these layers, as in q_proj,v_proj")
    add("--quantize", choices=("nf4", "fp4"), help="with --lora, hold the frozen layers in 4 bits")
    add("--backend", default="auto", choices=("auto", "eager", "aot_eager", "inductor"),
        help="as for acsolve.enable (default: auto)")  # fmt: skip
    add("--json", action="store_true", help="print one JSON object in place of the table")

    about = "compare the trials in a folder: tables, figures and report.html"
    report = commands.add_parser("report", help=about, description=about)
    report.set_defaults(run=_report)
    report.add_argument("folder", type=Path, metavar="DIR", help="the out= of a sweep")
    report.add_argument("--out", type=Path, metavar="DIR", help="write the files here instead")
    report.add_argument("--series", nargs="+", default=(), metavar="NAME", help=_SERIES)

    about = "score solvers on the shipped corpus: a leaderboard, tables and figures"
    bench = commands.add_parser("bench", help=about, description=about)
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add("solvers", nargs="+", metavar="SOLVER",
        help="a solver, a plugin, module:Class or pytorch, with any options: anneal, "
        "chen:method=sqrt, anneal:effort=4,seed=1 or mine.py:Mine:time_limit=10")  # fmt: skip
    add("--out", type=Path, required=True, metavar="DIR",
        help="for the results; the same command goes on from those that are there")  # fmt: skip
    subset = bench.add_mutually_exclusive_group().add_argument
    subset("--quick", action="store_true", help="only a fixed few of the graphs")
    subset("--graphs", nargs="+", default=(), metavar="GRAPH",
           help="names or globs of the corpus, and graph files or traces of your own")  # fmt: skip
    add("--tracks", nargs="+", default=(), metavar="TRACK",
        help="only these: recompute, fixed_order, offload, lora or sharded")  # fmt: skip
    add("--levels", nargs="+", default=(), metavar="LEVEL",
        help="only these limits: loose, medium, tight or tightest")  # fmt: skip
    add("--seeds", type=int, default=1, metavar="N",
        help="run each solver that has a seed under the seeds 0 to N-1 (default: 1)")  # fmt: skip
    add("--timeout", type=float, metavar="SECONDS",
        help="stop a solve after this long, and count it as having no plan "
        "(default: 600, or 60 with --quick, beyond any time_limit)")  # fmt: skip
    add("--force", action="store_true", help="solve the cases that already have a result, too")
    add("--series", nargs="+", default=(), metavar="NAME", help=_SERIES)
    add("--launcher", default="basic",
        help="where to solve: basic (the default), joblib, submitit_local or slurm")  # fmt: skip
    add("--jobs", type=int, metavar="N",
        help="how many jobs share the cases (default: one for each core)")  # fmt: skip
    add("--launcher-options", nargs="+", default=(), metavar="KEY=VALUE",
        help="keys of hydra.launcher, such as partition=cpu")  # fmt: skip
    return parser


def _explain(options: argparse.Namespace) -> None:
    from acsolve.report.explain.command import run

    run(options)


def _fit(options: argparse.Namespace) -> None:
    from acsolve.report.fit.command import run

    run(options)


def _report(options: argparse.Namespace) -> None:
    from acsolve.report.sweep import write_report

    write_report(options.folder, options.out, series=options.series)


def _bench(options: argparse.Namespace) -> None:
    from acsolve.bench.command import run

    run(options)


def _tell(level: str, message: object) -> None:
    print(f"{level}: {printable(str(message))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
