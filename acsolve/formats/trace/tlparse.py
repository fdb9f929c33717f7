"""The output folder of `tlparse`: a subfolder for each compile id, a file for each record."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from acsolve.formats.text import chunks, lines_of, read_bytes
from acsolve.formats.trace.log import rank_in
from acsolve.formats.trace.records import NAMES, Kind, Record, frame_name

# Before compiled autograd had an id, there were three.
_COMPILE_ID = re.compile(r"(?:(-|\d+)_)?(-|\d+)_(-|\d+)_(-|\d+)")
_NAME = "|".join(map(re.escape, NAMES))
_FILE = re.compile(rf"({_NAME})(?:_submod_\d+)?(?:_(\d{{1,9}}))?\.(?:txt|json)(?:\.gz)?")


def recognises(folder: Path) -> bool:
    return any(_COMPILE_ID.fullmatch(child.name) and _files(child) for child in folder.iterdir())


def scan(folder: Path) -> list[Record]:
    """The records in the order of the log, which the numbers in their names give."""
    symbols, rank = _from_envelopes(folder / "raw.jsonl")
    rank = rank_in(folder.name) if rank is None else rank
    numbered = []
    for child in sorted(folder.iterdir()):
        if ids := _COMPILE_ID.fullmatch(child.name):
            for match in _files(child):
                path = child / match[0]
                frame = frame_name(*ids.groups())
                record = Record(
                    NAMES[match[1]], str(path), 1, frame, rank, partial(read_bytes, path)
                )
                numbered.append((int(match[2] or 0), list(Kind).index(record.kind), record))
    for symbol in symbols:
        symbol.rank = rank
    return symbols + [record for *_, record in sorted(numbered, key=lambda item: item[:2])]


def _files(folder: Path) -> list[re.Match[str]]:
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    return [match for name in names if (match := _FILE.fullmatch(name))]


def _from_envelopes(path: Path) -> tuple[list[Record], int | None]:
    """Only the list of envelopes has the rank and the dynamic sizes."""
    records = list(_announced(path)) if path.is_file() else []
    ranks = (record.rank for record in records if record.rank is not None)
    return [record for record in records if record.symbol], next(ranks, None)


def _announced(path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines_of(chunks(path)), start=1):
        try:
            envelope = json.loads(line)
        except (ValueError, RecursionError):
            continue  # a size that is lost with it is reported where it is needed
        if isinstance(envelope, dict) and (record := Record.announced(envelope, str(path), number)):
            yield record
