"""From the command line's arguments to trials, and from their records to the results."""

import math
import os
from argparse import Namespace

from acsolve.bench import launch
from acsolve.bench.cases import quick_graphs, select
from acsolve.bench.entries import Entry
from acsolve.bench.results import write_results
from acsolve.bench.scores import Score, with_best, within_time
from acsolve.core.errors import InputError
from acsolve.report.console import say
from acsolve.report.documents import print_tables
from acsolve.report.series import choose
from acsolve.trials import record, runner
from acsolve.trials.config import Options, Trial
from acsolve.trials.folder import Folder, digest_of

TIMEOUT, QUICK_TIMEOUT = 600.0, 60.0  # seconds for one solve, beyond its time limit


def run(options: Namespace) -> None:
    for flag in ("seeds", "jobs", "timeout"):
        if (value := getattr(options, flag)) is not None and not 0 < value < math.inf:
            raise InputError(f"--{flag} must be above 0, not {value}")
    if options.launcher == "basic" and (options.jobs or options.launcher_options):
        raise InputError("--jobs and --launcher-options need a --launcher, such as joblib")
    parsed = [Entry.parse(text, options.seeds) for text in options.solvers]
    entries = {entry.name: entry for entry in parsed}
    choose(entries, options.series)  # a slip should not wait until all has run
    graphs = quick_graphs() if options.quick else options.graphs
    chosen = select(graphs, options.levels, options.tracks)

    out = options.out.expanduser()
    folder, began = Folder(out.absolute() / "records"), runner.now()
    files = {}
    for name, graph in chosen.own.items():
        with folder.claim(digest := digest_of(graph), lambda: None):
            files[name] = folder.path / folder.save_graph(graph, digest)

    def timeout(trial: Trial) -> float:
        usual = QUICK_TIMEOUT if options.quick else TIMEOUT
        return options.timeout or usual + (trial.time_limit or 0)

    runs = [
        (name, case, trial)
        for case in chosen.cases
        for name, entry in entries.items()
        for trial in entry.trials(case, files.get(case.graph))
    ]
    tasks = [
        launch.Task(
            f"{case.graph} {case.level}, {name}",
            trial,
            Options(out=str(folder.path), force=options.force, timeout=timeout(trial)),
        )
        for name, case, trial in runs
    ]
    if options.launcher == "basic":
        launch.run_here(tasks, began)
    else:
        jobs = options.jobs or os.cpu_count() or 1
        launch.run_launched(tasks, began, options.launcher, jobs, options.launcher_options)

    scores = [
        Score(name, case, within_time(record.load(folder.file(trial.name())), timeout(trial)))
        for name, case, trial in runs
    ]
    print_tables(write_results(with_best(scores), out, options.command, options.series))
    if earlier := sum(score.record.finished < began for score in scores):
        say(f"{earlier} of the {len(scores)} runs were read from earlier. --force repeats them.")
    say(f"Wrote {out / 'leaderboard.md'}, cases.md, both as .tex and .csv, and figures/")
