"""The one place where files become text, however they were saved: gzip, BOM, UTF-16, CRLF."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import msgspec

from acsolve.core.errors import InputError

PathLike = str | os.PathLike[str]

MAX_BYTES = 256 * 2**20  # of a file or a log record that is read whole, after decompression
# A parsed value takes up to 100 bytes for a few of text. A graph has about 40 for each op.
MAX_VALUES = 8_000_000

_CHUNK = 2**20


class CutShort(InputError):
    """A compressed file ends early or is corrupt. What came before has been yielded."""


def chunks(path: PathLike) -> Iterator[bytes]:
    """The file as UTF-8 with no BOM and `\\n` line ends, about a megabyte at a time."""
    with _opened(path) as file:
        head = file.peek(4)[:4]
        encoding = json.detect_encoding(head if any(head) else b"")
        # Bytes that are no UTF-8 pass through, for `decode`.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
        while piece := file.read1(_CHUNK):  # `read` would lose what precedes a cut in gzip data
            yield decoder.decode(piece).encode(errors=errors)
        yield decoder.decode(b"", final=True).encode(errors=errors)


def read_bytes(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    """All of `chunks`, refused as soon as it passes `limit`."""
    return joined(chunks(path), path, limit)


def joined(pieces: Iterable[bytes], path: PathLike, limit: int = MAX_BYTES) -> bytes:
    data = io.BytesIO()
    for piece in pieces:
        if data.tell() + len(piece) > limit:
            raise InputError(f"{path}: is larger than the limit of {limit / 2**20:g} MiB")
        data.write(piece)
    return data.getvalue()


def read_text(path: PathLike, limit: int = MAX_BYTES) -> str:
    return decode(read_bytes(path, limit))


def lines_of(pieces: Iterable[bytes], longest: int = _CHUNK) -> Iterator[bytes]:
    """The lines of a stream of any size. One of more than `longest` bytes loses its middle."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest[:longest] + piece).split(b"\n")
        yield from lines
    yield rest


def read_json(path: PathLike, limit: int = MAX_BYTES) -> Any:
    return json_in(chunks(path), path, limit)


def json_in(pieces: Iterable[bytes], path: PathLike, limit: int = MAX_BYTES) -> Any:
    """Reading stops as soon as the stream has too many values to parse."""
    return _parsed(joined(_counted(pieces, str(path)), path, limit), str(path), first_line=1)


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")  # what Windows editors call ANSI


def parse_json(data: bytes, where: str, first_line: int = 1) -> Any:
    """Plain dicts and lists, or an error that names `where` and the line."""
    return _parsed(next(_counted([data], where)), where, first_line)


def _counted(pieces: Iterable[bytes], where: str) -> Iterator[bytes]:
    """Each value of JSON follows one of these marks. Those inside strings count too."""
    values = 0
    for piece in pieces:
        values += sum(piece.count(mark) for mark in b",[{")
        if values > MAX_VALUES:
            raise InputError(f"{where}: has more than the limit of {MAX_VALUES:,} JSON values")
        yield piece


def _parsed(data: bytes, where: str, first_line: int) -> Any:
    if not data or data.isspace():
        raise InputError(f"{where}: is empty")
    try:
        data = data if data.isascii() else decode(data).encode()
        return msgspec.json.decode(data)
    except RecursionError:
        raise InputError(f"{where}: is nested too deeply") from None
    except MemoryError:
        raise InputError(f"{where}: is too large for the memory that is free") from None
    except msgspec.DecodeError as error:
        place = re.search(r" \(byte (\d+)\)", str(error))
        end = int(place[1]) if place else len(data.rstrip())
        line = first_line + data.count(b"\n", 0, end)
        cause = "JSON is cut short" if "truncated" in str(error) else str(error).split(" (byte")[0]
        raise InputError(f"{where}:{line}: {cause}") from None


@contextmanager
def located(where: str, line: int | None = None) -> Iterator[None]:
    """Say which file an `InputError` or a failed validation is about."""
    try:
        yield
    except (InputError, msgspec.ValidationError, RecursionError) as error:
        message = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
        place = where if line is None else f"{where}:{line}"
        raise InputError(message if message.startswith(where) else f"{place}: {message}") from None


@contextmanager
def _opened(path: PathLike) -> Iterator[io.BufferedReader]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(Path(path).open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = cast(io.BufferedReader, stack.enter_context(gzip.GzipFile(fileobj=file)))
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise CutShort(f"{path}: the gzip data is cut short or corrupt") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from None
