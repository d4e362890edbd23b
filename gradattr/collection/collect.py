"""`gradattr collect`, from opened rows to finished stores."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradattr.collection.auto_transform import with_best_transform
from gradattr.collection.checkpoints import at_each_checkpoint, trained_token_options, with_token_defaults
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.fit import FittedSet, fit_for
from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.header import (
    keep_unreached_limit,
    make_header,
    note_kept_rates,
    projection_of,
    require_same_on_all_ranks,
)
from gradattr.collection.loaded_model import optimizer_state_of, ranks_for, with_fit
from gradattr.collection.objective import require_objective
from gradattr.collection.preview import announce_dense_cost, preview_parameters, preview_set
from gradattr.collection.probe import probed_checkpoint, take_probe, with_probed_rows
from gradattr.collection.request import Job, Request
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer, StoredExamples
from gradattr.config.collect import FITTED_TRANSFORMS, TRANSFORMS, WorkOptions
from gradattr.data import Examples, Rows
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import Project
from gradattr.gradients.transforms import Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models.ranks import Ranks
from gradattr.store import (
    Checkpoint,
    Header,
    Store,
    Writer,
    attachments_digest,
    open_store,
    open_writer,
)
from gradattr.utils.console import format_count, note


@dataclass
class _Task:
    job: Job
    examples: Examples
    inputs: dict[str, str] | None  # digests of all that shaped the tokens
    vocabulary: dict[str, Any]
    computed: bool = False
    complete: bool = False
    store: Store | None = None


class Destination(NamedTuple):
    """A store that a run is about to write, at one checkpoint."""

    out: str
    header: Header
    examples: Examples
    transform: Transform | None
    attachments: Arrays | None
    checkpoint: int
    overwrite: bool


def collect_sets(request: Request, sets: list[Rows]) -> list[Store | None]:
    """Everything that can refuse does so, for both sets, before any row is stored."""
    options, specs = request.options, at_each_checkpoint(request.spec)
    if options.like is None:
        defaults = trained_token_options(specs[0])
        tokens = with_token_defaults(options.tokens, defaults, request.spec, "")
        target_tokens = with_token_defaults(options.target_tokens, defaults, request.spec, "target_")
        options = replace(options, tokens=tokens, target_tokens=target_tokens)
        request, specs = replace(request, options=options), [replace(spec, tokens=tokens) for spec in specs]
    else:
        specs = [own.for_targets(own.objective) if own.follow else own for own in specs]
    with ranks_for(specs[0].loading, options.work.parallel) as ranks, ExitStack() as cleanup:
        with ranks.all_or_none():
            row_tokenizer = ModelTokenizer(specs[0].loading)
            for spec in specs:
                optimizer_state_of(spec)
        tasks = []
        for job, rows in zip(request.jobs, sets, strict=True):
            tokens = options.target_tokens if job.is_target else options.tokens
            resumed = None if options.overwrite or options.dry_run or request.spec_of(job, specs[0]).follow else job.out
            examples, inputs = row_tokenizer.unless_stored(rows, tokens, resumed, ranks, cleanup)
            tasks.append(_Task(job, examples, inputs, row_tokenizer.vocabulary_record))

        with ranks.all_or_none():
            first, matches = tasks[0], None
            if specs[0].gradient.transform == "auto":
                begun = request.spec.stores.get(first.job.out)
                specs, matches = with_best_transform(specs, sets[0], first.examples, row_tokenizer.tokenizer, begun)
            if specs[0].follow or specs[0].uses_recorded_rows:
                specs[0], first.examples = with_followed_rows(
                    specs[0], sets[0], first.examples, row_tokenizer.tokenizer, cleanup, matches
                )
                first.inputs = None  # the tokens no longer follow from the data alone
            for task in tasks:
                if (objective := request.spec_of(task.job, specs[0]).objective).objective != "loss":
                    require_objective(specs[0], objective, task.examples, task.job.prefix)

        # A header lists all its checkpoints, so those of a series are each loaded once beforehand.
        series = [probed_checkpoint(spec, ranks) for spec in specs] if len(specs) > 1 else []
        if series and _needs_fit(request, specs[-1]):
            with open_collector(specs[-1], options.work, ranks) as collector:
                fit = _fit(request, collector, tasks, series)
            del collector
            specs, series = [replace(spec, fit=fit) for spec in specs], _fitted(series, attachments_digest(fit))
        for index, spec in enumerate(specs):
            if series:
                note(f"Checkpoint {index + 1} of {len(series)}: {series[index].name}")
            with open_collector(spec, options.work, ranks) as collector:
                _collect_at(request, collector, [task for task in tasks if not task.complete], series, index)
            del collector  # or its model would lie beside the next checkpoint's
            if options.dry_run or all(task.complete for task in tasks):
                break
    for task in tasks:
        if not task.complete and not options.dry_run:
            note(f"{task.job.out}: this part is done. The store is complete once the other parts are.")
    return [task.store for task in tasks]


def _collect_at(
    request: Request, collector: Collector, tasks: list[_Task], series: Sequence[Checkpoint], index: int
) -> None:
    """At one checkpoint."""
    options, ranks = request.options, collector.ranks
    probe = None
    if not series and not options.dry_run:
        with nullcontext() if ranks.sharded else ranks.all_or_none():
            probe = take_probe(collector.model, collector.backend.forward)
    if _needs_fit(request, collector.spec):
        fit = _fit(request, collector, tasks, [collector.model.checkpoint_with(None, probe)])
        collector.transform = with_fit(collector.spec, collector.model, ranks, fit)
        del fit
    checkpoint = collector.model.checkpoint_with(collector.transform, probe)
    if series and checkpoint != series[index]:
        raise GradattrError(f"{checkpoint.name} changed during the run. Wait until training has finished.")
    destinations, objectives = [], {task.job.out: request.spec_of(task.job, collector.spec).objective for task in tasks}
    for task in tasks:
        header = _header(request, collector, task, series or [checkpoint])
        request.spec_of(task.job, collector.spec).require_like(header)
        transform = collector.target_transform if task.job.is_target else collector.transform
        elsewhere = TRANSFORMS[header.transform].kept_once and (index or not request.holds_rows(task.job))
        attachments = transform.attachments(keep=ranks.first) if transform and not elsewhere else None
        destinations.append(
            Destination(task.job.out, header, task.examples, transform, attachments, index, options.overwrite)
        )
    if options.dry_run:
        with ranks.all_or_none():
            if ranks.first:
                for to in destinations:
                    print(preview_set(to.out, to.examples, to.header))
                print(preview_parameters(collector.model))
                announce_dense_cost(collector, max(1, len(series)) * sum(len(task.examples) for task in tasks))
        return
    for to in destinations:
        if not index and (begun := request.spec.stores.get(to.out)):
            note_kept_rates(to.out, begun, to.header)
    with ExitStack() as stack:
        writers = [_open_writer(to, options.work, ranks, stack) for to in destinations]
        for task, to, writer in zip(tasks, destinations, writers, strict=True):
            if pending := ranks.broadcast(len(writer.pending()) if writer else 0):
                task.computed = True
                with ranks.all_or_none():
                    if isinstance(task.examples, StoredExamples):
                        task.examples = task.examples.tokenized()
                    if ranks.first:
                        announce_dense_cost(collector, -(-pending // ranks.count))
                reducer = Project(collector.projectors, to.header.number_format)
                with collector.differentiating(objectives[to.out]):
                    collector.write(task.examples, to.transform, reducer, writer, to.out)
            _finish(task, writer, ranks)


def _needs_fit(request: Request, spec: GradientSpec) -> bool:
    unfitted = spec.gradient.transform in FITTED_TRANSFORMS and spec.fit is None and spec.like is None
    return unfitted and not request.options.dry_run


def _fit(request: Request, collector: Collector, tasks: list[_Task], checkpoints: Sequence[Checkpoint]) -> Arrays:
    """One for all checkpoints, made at the last."""

    def header(task: _Task, fingerprint: str | None) -> Header:
        return _header(request, collector, task, _fitted(checkpoints, fingerprint))

    sets = [FittedSet(task.job.out, task.examples, partial(header, task)) for task in tasks]
    return fit_for(collector, sets, overwrite=request.options.overwrite)


def _fitted(checkpoints: Sequence[Checkpoint], fingerprint: str | None) -> list[Checkpoint]:
    return [replace(item, optimizer=fingerprint) for item in checkpoints]


def _open_writer(to: Destination, work: WorkOptions, ranks: Ranks, cleanup: ExitStack) -> Writer | None:
    """On the first rank."""
    with ranks.all_or_none():
        if not ranks.first:
            return None
        writer = open_writer(
            to.out,
            to.header,
            hashes=to.examples.hashes,
            overwrite=to.overwrite,
            shard_rows=work.shard_rows,
            part=work.part_numbers(),
            attachments=to.attachments,
            checkpoint=to.checkpoint,
        )
        return cleanup.enter_context(writer)


def _header(request: Request, collector: Collector, task: _Task, checkpoints: Sequence[Checkpoint]) -> Header:
    spec = request.spec_of(task.job, collector.spec)
    projection = projection_of(collector.projectors, spec.gradient.seed)
    record: dict[str, Any] = task.examples.record() | {"inputs": task.inputs, "vocabulary": task.vocabulary}
    if spec.tokens.max_length is None and (begun := spec.stores.get(task.job.out)):
        keep_unreached_limit(record["token_options"], begun, task.examples)
    with collector.differentiating(spec.objective):
        settings = request.settings(task.job, spec)
        header = make_header(spec, collector.model, checkpoints, projection, record, settings, collector.identity)
        resumed = None if request.options.overwrite else spec.stores.get(task.job.out)
        header = with_probed_rows(header, collector, task.examples, resumed)
    require_same_on_all_ranks(collector.ranks, header, task.examples)
    return header


def _finish(task: _Task, writer: Writer | None, ranks: Ranks) -> None:
    out = task.job.out
    with ranks.all_or_none():
        task.store = writer.finish() if writer else None
    task.complete = ranks.broadcast(task.store is not None)
    if task.store is not None:
        size = f"{format_count(len(task.store), 'row')} x {', '.join(map(str, task.store.dims))}"
        note(f"Wrote {out}: {size}." if task.computed else f"{out} is already complete: {size}.")
    elif task.complete and Path(out).exists():  # other nodes need not see the first rank's disk
        task.store = open_store(out)
