"""A folder of records, which sweeps may share and which may be killed at any moment."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from acsolve.core.errors import InputError
from acsolve.core.files import write_atomically
from acsolve.core.graph import Graph
from acsolve.trials import record
from acsolve.trials.record import Record


@dataclass(frozen=True)
class Folder:
    path: Path

    def file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def find(self, name: str) -> Record | None:
        """The record of that name. A damaged one counts as missing, so its trial runs again."""
        try:
            return record.load(self.file(name))
        except InputError:
            return None

    def read(self) -> tuple[dict[str, Record], list[str]]:
        """The records by name, and a line about each JSON file that is not a sound one."""
        if not self.path.is_dir():
            raise InputError(f"{self.path}: is not a folder")
        records: dict[str, Record] = {}
        problems = []
        for file in sorted(self.path.glob("[!.]*")):
            if not file.name.lower().endswith((".json", ".json.gz")):
                continue
            try:
                # A sweep does not see a gzipped record, so a plain one of its name is the newer.
                records.setdefault(Path(file.name.removesuffix(".gz")).stem, record.load(file))
            except InputError as error:
                problems.append(str(error))
        return records, problems

    @contextmanager
    def claim(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the only right to run a trial. The system frees it if this process dies."""
        lock = FileLock(self._work / f"{name}.lock")
        new = [folder for folder in (self._work, *self._work.parents) if not folder.exists()]
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        except OSError as error:
            raise InputError(f"out={self.path} cannot be written: {error.strerror}") from None
        try:
            yield
        except InputError:  # leaves nothing behind
            with suppress(OSError):
                Path(lock.lock_file).unlink()
                for folder in new:
                    folder.rmdir()
            raise
        finally:
            lock.release()

    def save(self, name: str, trial: Record) -> None:
        """Only while the trial is claimed."""
        write_atomically(self._work / name, trial.encode())
        (self._work / name).replace(self.file(name))

    def save_graph(self, graph: Graph, name: str) -> str:
        """Store a graph of the claimed trial `name` once for all trials. Gives its place."""
        place = f"graphs/{digest_of(graph)}.json"
        if not (self.path / place).exists():
            (self.path / place).parent.mkdir(exist_ok=True)
            graph.save(self._work / name)
            (self._work / name).replace(self.path / place)
        return place

    @property
    def _work(self) -> Path:
        """Holds the locks, and files until they are whole, so a kill leaves no scrap in sight."""
        return self.path / ".work"


def digest_of(graph: Graph) -> str:
    return hashlib.sha256(msgspec.json.encode(graph)).hexdigest()[:16]
