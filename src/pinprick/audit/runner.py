"""Carrying out a plan into a RUN folder, alone or beside other processes."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pinprick
from pinprick.analysis.interpretability import add_saliency
from pinprick.audit import trust
from pinprick.audit.alignment import aligned
from pinprick.audit.chance import check_accuracy
from pinprick.audit.differences import check_reusable, new_manifest
from pinprick.audit.growth import growth
from pinprick.audit.plan import Plan
from pinprick.audit.relevance import add_relevance
from pinprick.audit.worker import Worker
from pinprick.core.engine import batch_size_for
from pinprick.core.inputs import as_images
from pinprick.driver.attacker import Attacker
from pinprick.driver.exhaustive import describe_cost
from pinprick.errors import InputError
from pinprick.report import write_report
from pinprick.runs.checksums import altered
from pinprick.runs.files import DERIVED, DETECTION, REGIONS, REPORT, as_json, checksum
from pinprick.runs.records import EXHAUSTIVE
from pinprick.runs.store import Store, Work
from pinprick.runs.stored import Run, read_manifest, read_run
from pinprick.sources.feed import Feed
from pinprick.sources.models import LoadedModel
from pinprick.text.progress import progress_bar, rank_and_world_size, tell
from pinprick.text.words import counted

_CONTINUES = "Finished batches are kept, and the same command continues the run."
_POOL = 4  # Results are saved every four batches, so a crash loses at most that much work.
_LEAST_TO_POOL = 16
_MOST_PIXELS_HELD = 50_000_000  # The photos of one stored batch are in memory together, several times over.


def carry_out(
    plan: Plan, model: LoadedModel, feed: Feed, out: str | Path, *, form: str | None = None, allow_chance: bool = False
) -> Run:
    """Begin the run, or add to it what it lacks of the plan. Returns it once it is complete and has its report."""
    store, attacker = Store(Path(out).expanduser()), Attacker(model.probed, form=form)
    if not store.begun or len(feed) > read_manifest(store.folder).data.images:
        check_accuracy(feed, model, allow_chance, frugal=plan.queries is not None)
    present = new_manifest(plan, model, feed, _stored_batch(plan, model, feed))
    check_reusable(store.open(present), present, model)
    command = checksum(as_json([present.settings, plan.gate, min(plan.limit or len(feed), len(feed))]))[:16]
    with _continuable(), store.turn(command):
        run = store.stored()
        plan, feed = aligned(run, store.digests(), plan, feed)
        plan, work = growth(run, present, plan, feed)
        store.reopen(run, work)
    try:
        with _continuable():
            trust.remember(model, read_manifest(store.folder).model)
            _announce(run, work)
            _finish(store, Worker(plan, model, attacker, work, run), feed)
            store.publish()
            with store.lock():
                run = read_run(store.folder)
                wanted = (REPORT, REGIONS) if run.is_explanation else (REPORT,)
                if altered(run.folder, DERIVED) or not all((run.folder / name).exists() for name in wanted):
                    if run.is_explanation:
                        add_relevance(run, attacker, plan.first, model.device)
                    add_saliency(run, model)
                    write_report([run.folder])
    except InputError:
        store.withdraw()
        raise
    except KeyboardInterrupt:
        with suppress(OSError):
            store.publish()
        tell(f"Interrupted. {_CONTINUES}")
        raise
    finally:
        store.leave()
    return run


@contextmanager
def _continuable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.add_note(f"({_CONTINUES})")
        raise


def _announce(run: Run, work: Work) -> None:
    if rank_and_world_size()[0] != 0:
        return
    images, left = work.manifest.data.images, set[int]().union(*work.missing.values())
    if run.records and (added := [name for name in work.missing if name not in run.attacks]):
        tell(f"{run.folder} keeps its {counted(len(run.records), 'row')}, and gains {', '.join(added)}.")
    elif len(left) < images:
        tell(f"{run.folder} already holds {images - len(left):,} of {counted(images, 'image')}.")
    if work.outdates_detection and (run.folder / DETECTION).exists():
        tell("Note: The detectors' figures do not cover the new rows, and are removed: run `pinprick detect` again.")


def _stored_batch(plan: Plan, model: LoadedModel, feed: Feed) -> int:
    """More images than a pass holds, so that the hard ones share their passes. Small passes gain too little."""
    fitting = batch_size_for(model.device, feed.shape)
    usual = fitting if EXHAUSTIVE in plan.attacks or fitting < _LEAST_TO_POOL else _POOL * fitting
    held = max(_MOST_PIXELS_HELD // max(feed.most_pixels, 1), 1)
    return min(model.probed.batch_size or usual, held, math.ceil(len(feed) / rank_and_world_size()[1]))


def _finish(store: Store, worker: Worker, feed: Feed) -> None:
    (rank, world_size), stored, pending = rank_and_world_size(), read_manifest(store.folder), store.pending()
    size, plan, model = stored.batch, worker.plan, worker.model
    left = sum(worker.count(range(start, start + size)) for start in pending)
    if worker.attacker.form is None and stored.device == model.device.type:
        worker.attacker.form = stored.form
    if not pending:
        return
    if (begun_with := stored.versions.get("pinprick")) != pinprick.__version__:
        worker.remarks.append(
            f"The run was begun with Pinprick {begun_with} and continued with {pinprick.__version__}, whose methods "
            "may find other sizes. For figures that can be repeated, make it again in one version."
        )
    if rank == 0 and worker.missing.get(EXHAUSTIVE):
        tell(
            describe_cost(
                model.probed, as_images(feed.spread(8).images.to(model.device)), plan.attacks[EXHAUSTIVE], left
            )
        )

    with progress_bar(f"Attacking {counted(left, 'image')} on {model.device.type}", left, shown=rank == 0) as show:
        done = 0.0

        def advance(images: float, finished: bool) -> None:
            nonlocal done
            show(min(world_size * (done + images), left))
            done += images * finished

        # A process does its own share, then what the others have not reached, then what they hold, since they may die.
        _sweep(
            store,
            worker,
            feed,
            size,
            {start for start in pending if start // size % world_size == rank},
            False,
            advance,
        )
        for wait in (False, True):
            _sweep(store, worker, feed, size, set(store.pending()), wait, advance)


def _sweep(
    store: Store,
    worker: Worker,
    feed: Feed,
    size: int,
    starts: set[int],
    wait: bool,
    advance: Callable[[float, bool], None],
) -> None:
    if not starts:
        return
    with ThreadPoolExecutor(1) as writer:
        writing: Future[None] | None = None
        for batch in feed.batches(size, starts):
            if (lock := store.claim(batch.start, wait)) is None:
                continue
            count = worker.count(range(batch.start, batch.start + size))

            def progress(share: float, count: int = count, writing: Future[None] | None = writing) -> None:
                if writing is not None and writing.done():
                    writing.result()  # A full disk stops the run now, not after another batch.
                advance(share * count, False)

            try:
                batch.tell_of_skipped()
                part, images = worker.work(batch, progress)
                if writing is not None:
                    writing.result()
            except BaseException:
                lock.release()
                raise
            writing = writer.submit(store.commit, batch.start, part, images, lock)
            advance(count, True)
        if writing is not None:
            writing.result()
