"""Laying the present data over a stored run's: its images first, in its order, and then the new ones."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import TypeVar

from pinprick.audit.plan import Plan
from pinprick.core.inputs import as_count
from pinprick.errors import InputError
from pinprick.runs.files import MANIFEST
from pinprick.runs.manifest import DataRecord
from pinprick.runs.stored import Run, read_manifest
from pinprick.sources.feed import Feed, digest_of
from pinprick.sources.opening import SourceOptions
from pinprick.sources.samples import Sample, Source
from pinprick.text.words import counted

_DIGEST_BYTES = hashlib.sha256().digest_size
Given = TypeVar("Given", bound=SourceOptions)


def reaching_run(out: Path, options: Given) -> Given:
    """The options, with a limit that takes in every image of the stored run, so that all can be recognised."""
    limit, raised = as_count(options.get("limit"), "--limit", 1), options.copy()
    if limit is not None and (out / MANIFEST).exists():
        raised["limit"] = max(limit, read_manifest(out).data.images)
    return raised


def described_data(feed: Feed) -> DataRecord:
    return DataRecord(
        name=feed.name,
        images=len(feed),
        shape=feed.shape,
        sha256=feed.sha256,
        labels=feed.labels_from,
        labels_sha256=_labels_digest(feed.labels),
    )


def listed_digests(feed: Feed) -> bytes:
    """What digests.txt holds: a line for each image."""
    return feed.digests.hex("\n", _DIGEST_BYTES).encode() + b"\n"


def aligned(run: Run, listed: bytes, plan: Plan, feed: Feed) -> tuple[Plan, Feed]:
    """The plan and the data in the run's order, as far as the plan's limit or the run's last row, whichever is later.

    `listed` is the run's digests.txt. Without it, the run's images must come first in the data.

    Raises:
        InputError: The data lacks an image of the run, or gives it another label.
    """
    stored, places = run.manifest.data, defaultdict[bytes, list[int]](list)
    for position, digest in reversed(list(enumerate(_split(feed.digests)))):
        places[digest].append(position)
    known = _split(_known_digests(stored, listed, feed))
    renamed = _renamed(feed, set(known)) if known and not places.keys() >= set(known) else {}
    digests = _split(feed.digests)
    for position, (_, digest) in renamed.items():
        places[digests[position]].remove(position)
        places[digest].insert(0, position)
    order = [places[digest].pop() for digest in known if places[digest]]
    if len(order) < stored.images:
        lacking = stored.images - len(order)
        which = f"{lacking:,} of them {'is' if lacking == 1 else 'are'}" if order else "at least one is"
        raise InputError(
            f"{run.folder} holds a run that differs in the data (the run has other images, "
            f"{counted(stored.images, 'image')} from {stored.name}, and {which} missing, changed or renamed). "
            "Give those images too, or name another --out."
        )
    if _labels_digest(feed.labels and [feed.labels[at] for at in order]) != stored.labels_sha256:
        raise InputError(f"{run.folder} holds a run that differs in the data's labels. Name another --out.")
    order += sorted(chain.from_iterable(places.values()))
    reached = 1 + max((each.index for each in chain(run.records, run.manifest.skipped)), default=-1)  # type: ignore[attr-defined]
    order = order[: max(plan.limit or len(order), reached)]
    attacks = {
        name: replace(attack, target=[attack.target[at] for at in order]) if isinstance(attack.target, list) else attack
        for name, attack in plan.attacks.items()
    }
    return replace(plan, attacks=attacks), _reordered(feed, order, renamed)


def _known_digests(stored: DataRecord, listed: bytes, feed: Feed) -> bytes:
    """Those of the run's images; nothing if neither its list nor the data's beginning has them."""
    try:
        own = bytes.fromhex(listed.decode())
    except ValueError:
        own = b""
    firsts = (digests[: stored.images * _DIGEST_BYTES] for digests in (own, feed.digests))
    return next((digests for digests in firsts if hashlib.sha256(digests).hexdigest() == stored.sha256), b"")


def _renamed(feed: Feed, known: set[bytes]) -> dict[int, tuple[str, bytes]]:
    """By position, the name and the digest that an image has in the run, where the data now gives it others.

    Names begin at the folder that all the data shares, so they grow longer when images from elsewhere join.
    """
    lacking, found = known.difference(digests := _split(feed.digests)), {}
    for position, sample in enumerate(islice(_samples(feed), len(feed))):
        parts = sample.name.split("/") if digests[position] not in known else []
        for name in ("/".join(parts[depth:]) for depth in range(1, len(parts))):
            if (digest := digest_of(replace(sample, name=name))) in lacking:
                found[position] = name, digest
                lacking.remove(digest)
                break
    return found


def _samples(feed: Feed) -> Iterator[Sample]:
    return chain.from_iterable(source.samples() for source in feed.sources)


def _reordered(feed: Feed, order: list[int], renamed: dict[int, tuple[str, bytes]]) -> Feed:
    # Data can only be read from its start, so each stretch of rising positions takes a pass of its own.
    turns = [0, *(at + 1 for at, (one, following) in enumerate(pairwise(order)) if following < one), len(order)]

    def samples() -> Iterator[Sample]:
        for start, end in pairwise(turns):
            wanted = set(order[start:end])
            for at, sample in enumerate(islice(_samples(feed), order[end - 1] + 1)):
                if at in wanted:
                    yield replace(sample, name=renamed[at][0]) if at in renamed else sample

    digests = _split(feed.digests)
    return replace(
        feed,
        sources=[Source(feed.name, samples, feed.labels_from or "")],
        labels=feed.labels and [feed.labels[at] for at in order],
        digests=b"".join(renamed[at][1] if at in renamed else digests[at] for at in order),
    )


def _split(digests: bytes) -> list[bytes]:
    return [digests[start : start + _DIGEST_BYTES] for start in range(0, len(digests), _DIGEST_BYTES)]


def _labels_digest(labels: object) -> str | None:
    return hashlib.sha256(json.dumps(labels).encode()).hexdigest() if labels else None
