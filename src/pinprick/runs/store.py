"""Writing a RUN so that it survives a crash and any number of processes, and can grow.

A batch is done once its file is in parts/, and that file appears whole, after the batch's images. A command that finds
rows in the run first gathers them in parts/earlier.json. results.csv and summary.json are only ever rebuilt from these
files. The system frees a process's locks when it dies.
"""

import math
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec import Struct

from pinprick.core.codec import Pixels
from pinprick.errors import InputError
from pinprick.runs import checksums, migration, png
from pinprick.runs.checksums import write_checked
from pinprick.runs.files import (
    CHECKSUMS,
    DECISIONS,
    DERIVED,
    DETECTION,
    DIGESTS,
    MANIFEST,
    MASK,
    RESULTS,
    SUMMARY,
    as_json,
    existing,
    inside,
    read_json,
    write_atomically,
)
from pinprick.runs.manifest import Manifest, Skipped
from pinprick.runs.records import Decided, Record, as_csv, decided, from_cells, with_decisions
from pinprick.runs.stored import Run, read_manifest, read_records, read_run
from pinprick.sources.photos import THREADS
from pinprick.text.progress import tell

PARTS, LOCKS = "parts", ".locks"
_EARLIER = f"{PARTS}/earlier.json"  # All that the run held when the present command began.
# This is all that a run, or a later command on it, may write.
_WRITTEN = (RESULTS, SUMMARY, DECISIONS, *DERIVED, MASK, DIGESTS, CHECKSUMS, PARTS, "images", "saliency", "demo.png")
_PUBLISHING_SHARE = 0.02  # At most this share of a run's time goes into rebuilding results.csv.


class Part(Struct):
    """One batch under every method, as parts/ holds it."""

    rows: list[list[str]]
    skipped: list[Skipped]
    diagnostics: list[str]
    search: dict[str, str]  # The device, form and loop; empty if no image needed a search.
    decisions: list[Decided] = []

    def holding(self, records: list[Record]) -> "Part":
        return msgspec.structs.replace(self, rows=[record.cells() for record in records], decisions=decided(records))


@dataclass(frozen=True)
class Work:
    """What a command is to add to a run."""

    manifest: Manifest  # The run as it is to be.
    missing: dict[str, set[int]]  # For each of the command's attacks, the images on which it has no row yet.
    digests: bytes  # What digests.txt is to hold.
    mask: Pixels | None
    outdates_detection: bool


class Store:
    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--out names {folder}, which is a file: name a folder.")
        self.folder = folder
        self._next_publication = 0.0
        self._starts: list[int] = []  # Where the batches that this command needs begin.
        self._presence: BaseFileLock | None = None  # It is held for as long as this process works on the run.
        self._alone, self._outdates_detection = True, False
        self._finished: bytes | None = None  # run.json as it was, if the run was complete before this command.

    @property
    def begun(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def lock(self, name: str = "run") -> BaseFileLock:
        # A batch's lock is taken by the thread that attacks and freed by the one that writes.
        return FileLock(inside(self.folder, f"{LOCKS}/{name}"), thread_local=False)

    def open(self, manifest: Manifest) -> Run:
        """Begin this run, unless the folder holds one. Returns the folder's run, with every row that is stored."""
        if (taken := [name for name in _WRITTEN if os.path.lexists(self.folder / name)]) and not self.begun:
            raise InputError(
                f"{self.folder} is not a run, and its {taken[0]} would be overwritten: name another --out."
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, PermissionError) as error:
            raise InputError(f"--out {self.folder} cannot be made ({error.strerror}): name another folder.") from None
        with self.lock():
            if not self.begun:
                write_atomically(self.folder / MANIFEST, as_json(manifest))
        return self.stored()

    def stored(self) -> Run:
        """The run with every row that is stored, published or not. Rows are as they lie on disk."""
        with self.lock():
            if read_manifest(self.folder).complete:
                return Run(self.folder, read_run(self.folder).manifest, read_records(self.folder))
            return self._gathered()

    @contextmanager
    def turn(self, command: str) -> Iterator[None]:
        """Wait until no process of another command works on the run, and let none in while the block runs.

        After the block, this process counts as working on it until `leave`. Those of one command work side by side.
        """
        with self.lock("door"):
            self._alone = True
            for path in sorted(inside(self.folder, LOCKS).glob("working-*")):
                other = self.lock(path.name)
                try:
                    other.acquire(timeout=0)
                except Timeout:
                    if path.name.startswith(f"working-{command}-"):
                        self._alone = False
                        continue
                    tell(f"Waiting for another command, which is writing to {self.folder}.")
                    other.acquire(timeout=math.inf)
                _retire(other)
            yield
            self._presence = self.lock(f"working-{command}-{uuid.uuid4().hex}")
            self._presence.acquire()

    def leave(self) -> None:
        if self._presence is not None:
            _retire(self._presence)

    def reopen(self, run: Run, work: Work) -> None:
        """During a `turn`: make room for the work in the run that `stored` gave. A crash at any point loses no row."""
        size, self._outdates_detection = work.manifest.batch, work.outdates_detection
        self._starts = sorted({index // size * size for indices in work.missing.values() for index in indices})
        if not self._alone or (run.manifest.complete and not self._starts):
            return
        with self.lock():
            if work.mask is not None and not (self.folder / MASK).exists():
                write_atomically(self.folder / MASK, png.encode(work.mask))
            if not self.digests().startswith(work.digests):
                write_atomically(self.folder / DIGESTS, work.digests)
            if run.manifest.complete:
                self._finished = (self.folder / MANIFEST).read_bytes()
                # Format 1 keeps its checksums in the run.json that is about to be replaced.
                write_atomically(self.folder / CHECKSUMS, as_json(checksums.recorded(self.folder)))
            elif self._parts():
                self._write(run)
            if run.records or run.manifest.skipped:
                earlier = Part([], run.manifest.skipped, [], {}).holding(run.records)
                write_atomically(inside(self.folder, _EARLIER), msgspec.json.encode(earlier))
            for path in self._parts():
                path.unlink()
            # An unfinished run is not held to its checksums. Written first, they would not fit a finished one.
            write_atomically(self.folder / MANIFEST, as_json(msgspec.structs.replace(work.manifest, complete=False)))

    def digests(self) -> bytes:
        """What digests.txt holds; nothing in a run of format 1."""
        return existing(self.folder, DIGESTS).read_bytes() if (self.folder / DIGESTS).exists() else b""

    def withdraw(self) -> None:
        """Undo a command that was refused before its first result, so that the corrected one can use the folder."""
        with self.lock():
            if not self.begun or self._parts() or read_manifest(self.folder).complete:
                return
            if self._finished is not None:
                write_atomically(self.folder / MANIFEST, self._finished)
                shutil.rmtree(inside(self.folder, PARTS), ignore_errors=True)
            elif not (self.folder / RESULTS).exists():
                for name in (MASK, DIGESTS, CHECKSUMS, MANIFEST):
                    (self.folder / name).unlink(missing_ok=True)

    def pending(self) -> list[int]:
        """The positions at which the batches still to be done begin."""
        # The manifest is written last, and the parts are deleted only once it says complete.
        done = {path.stem for path in self._parts()}
        return [] if read_manifest(self.folder).complete else [at for at in self._starts if _stem(at) not in done]

    def claim(self, start: int, wait: bool) -> BaseFileLock | None:
        """The batch's lock, held; None if the batch is done, or another process has it and we do not wait."""
        lock = self.lock(_stem(start))
        try:
            # With -1 for no timeout, filelock 3 takes a lock that the writing thread released for a deadlock.
            lock.acquire(timeout=math.inf if wait else 0)
        except Timeout:
            return None
        if self._part(start).exists() or read_manifest(self.folder).complete:
            _retire(lock)
            return None
        return lock

    def commit(self, start: int, part: Part, images: dict[str, Pixels], lock: BaseFileLock) -> None:
        def save(path: str) -> None:
            write_atomically(inside(self.folder, path), png.encode(images[path]))

        try:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(save, images))
            if self._outdates_detection:
                (self.folder / DETECTION).unlink(missing_ok=True)
            write_atomically(self._part(start), msgspec.json.encode(part))
        except BaseException:
            lock.release()
            raise
        _retire(lock)
        if time.monotonic() >= self._next_publication:
            self.publish()

    def publish(self) -> None:
        """Rebuild results.csv, summary.json and run.json from the parts."""
        with self.lock():
            started, complete = time.monotonic(), read_manifest(self.folder).complete
            if not complete and (self._parts() or not self._starts):
                # Processes commit without this lock, so what is pending is asked before the parts are read.
                complete, run = not self.pending(), self._gathered()
                run.manifest.complete = complete
                self._write(run)
            if complete:
                shutil.rmtree(inside(self.folder, PARTS), ignore_errors=True)
            self._next_publication = started + (time.monotonic() - started) / _PUBLISHING_SHARE

    def _write(self, run: Run) -> None:
        counts = Counter(record.method for record in run.records)
        for name, attack in run.attacks.items():
            attack.images = counts[name]
        read = Run(self.folder, run.manifest, migration.rows(run.manifest, run.records))
        if run.settings.goal is not None:
            write_checked(self.folder, DECISIONS, msgspec.json.encode(decided(run.records)) + b"\n")
        write_checked(self.folder, RESULTS, as_csv(run.records))
        write_checked(self.folder, SUMMARY, as_json(read.figures))
        write_checked(self.folder, MANIFEST, as_json(run.manifest))

    def _gathered(self) -> Run:
        manifest, earlier = read_manifest(self.folder), inside(self.folder, _EARLIER)
        # A run that was copied without its parts still has what it had published.
        published = (self.folder / RESULTS).exists() and not earlier.exists() and not self._parts()
        sound = published and not checksums.altered(self.folder, (RESULTS, DECISIONS))
        records = read_records(self.folder) if sound else []
        skipped = list(manifest.skipped)
        for part, its_records in map(_read_part, [earlier] * earlier.exists() + self._parts()):
            records += its_records
            skipped += part.skipped
            manifest.diagnostics = list(dict.fromkeys(manifest.diagnostics + part.diagnostics))
            if manifest.form is None and part.search:
                manifest.device, manifest.form, manifest.loop = (
                    part.search.get(key, "") for key in ("device", "form", "loop")
                )
        manifest.skipped = sorted({each.index: each for each in skipped}.values(), key=lambda each: each.index)
        # A crash while the parts were being gathered leaves some rows in two files.
        order = list(manifest.settings.methods)
        placed = {(record.index, order.index(record.method)): record for record in records}
        return Run(self.folder, manifest, [placed[place] for place in sorted(placed)])

    def _part(self, start: int) -> Path:
        return inside(self.folder, f"{PARTS}/{_stem(start)}.json")

    def _parts(self) -> list[Path]:
        try:
            paths = inside(self.folder, PARTS).iterdir()
            return sorted(path for path in paths if path.suffix == ".json" and path.stem.isdigit())
        except FileNotFoundError:
            return []


def _read_part(path: Path) -> tuple[Part, list[Record]]:
    try:
        part = read_json(path, Part)
        return part, with_decisions([from_cells(cells) for cells in part.rows], part.decisions)
    except ValueError:
        raise InputError(f"{path} is damaged: delete it, and the same command does its batch again.") from None


def _stem(start: int) -> str:
    return f"{start:09d}"


def _retire(lock: BaseFileLock) -> None:
    """The lock guards nothing any more, so its file can go."""
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()
