"""The steps of `gradattr collect`, from opened data sets to finished stores. `gradattr.collect` calls `collect_sets`.

A call can collect several sets (the training rows and their targets) at several checkpoints. The loop over the
batches of one set is in `collector.py`.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradattr.collection.auto_transform import with_best_transform
from gradattr.collection.checkpoints import specs_by_checkpoint, trained_token_options, with_token_defaults
from gradattr.collection.collector import Collector, open_collector
from gradattr.collection.fit import load_or_fit
from gradattr.collection.follow.row_weights import with_followed_rows
from gradattr.collection.follow.saved_settings import with_saved_settings
from gradattr.collection.header import (
    check_same_on_all_ranks,
    keep_stored_max_length,
    make_header,
    projection_of,
)
from gradattr.collection.loaded_model import find_optimizer_state, open_ranks, transform_from_fit
from gradattr.collection.objective import check_objective
from gradattr.collection.preview import announce_dense_cost, preview_parameters, preview_set
from gradattr.collection.probe import probed_checkpoint, take_probe, with_probed_rows, with_reference_config
from gradattr.collection.request import Job, Request
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer, StoredExamples
from gradattr.config.collect import FITTED_TRANSFORMS, TRANSFORMS
from gradattr.data import Examples, Rows
from gradattr.errors import GradattrError
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.gradients.transforms import Transform
from gradattr.gradients.transforms.base import Arrays
from gradattr.models.distributed.ranks import Ranks
from gradattr.store.attachments import attachments_digest
from gradattr.store.header import Checkpoint, Header
from gradattr.store.reader import Store, open_store
from gradattr.store.writer import Writer, open_writer
from gradattr.utils.console import format_count, note


@dataclass
class _Task:
    """A tokenized set, and how far its store has got."""

    job: Job
    examples: Examples
    inputs: dict[str, str] | None  # digests of the rows and settings, which let a rerun skip tokenizing
    vocabulary: dict[str, Any]
    computed: bool = False  # whether this call computed any of its rows
    complete: bool = False
    store: Store | None = None


def collect_sets(request: Request, sets: list[Rows]) -> list[Store | None]:
    """Collect each set into its store. All sets are checked before any row is stored.

    The result has None for a store that is not complete, as after a dry run or while other parts are running.
    """
    options, specs = request.options, specs_by_checkpoint(request.spec)
    with open_ranks(specs[0].loading, options.work.parallel) as ranks, ExitStack() as cleanup:
        with ranks.share_errors():
            row_tokenizer = ModelTokenizer(specs[0].loading)
            for spec in specs:
                find_optimizer_state(spec)  # raises if it is needed and missing
            if options.like is None:
                request, specs, sets = _apply_training_settings(request, specs, sets, row_tokenizer)
            else:
                specs = [spec.for_targets(spec.objective) if spec.follow else spec for spec in specs]
        tasks = [
            _tokenize(request, job, rows, specs[0], row_tokenizer, ranks, cleanup)
            for job, rows in zip(request.jobs, sets, strict=True)
        ]
        with ranks.share_errors():
            specs = _choose_method(request, specs, tasks[0], sets[0], row_tokenizer, cleanup)
            for task in tasks:
                objective = request.spec_of(task.job, specs[0]).objective
                check_objective(specs[0], objective, task.examples, task.job.prefix)

        # A header lists all of a store's checkpoints, so each checkpoint of a series is loaded once beforehand.
        series = [probed_checkpoint(spec, ranks) for spec in specs] if len(specs) > 1 else []
        if series and _needs_fit(request, specs[-1]):
            # All checkpoints share one preconditioner, which is fitted at the last of them.
            with open_collector(specs[-1], options.work, ranks) as collector:
                fit = _fit(request, collector, tasks, series)
            del collector
            specs = [replace(spec, fit=fit) for spec in specs]
            fingerprint = attachments_digest(fit)
            series = [replace(checkpoint, optimizer=fingerprint) for checkpoint in series]

        for index, spec in enumerate(specs):
            if series:
                note(f"Checkpoint {index + 1} of {len(series)}: {series[index].name}")
            with open_collector(spec, options.work, ranks) as collector:
                _collect_checkpoint(request, collector, [task for task in tasks if not task.complete], series, index)
            del collector  # frees this model before the next one is loaded
            if options.dry_run or all(task.complete for task in tasks):
                break
    for task in tasks:
        if not task.complete and not options.dry_run:
            note(f"{task.job.out}: this part is done. The store is complete once the other parts are.")
    return [task.store for task in tasks]


def _apply_training_settings(
    request: Request, specs: list[GradientSpec], sets: list[Rows], row_tokenizer: ModelTokenizer
) -> tuple[Request, list[GradientSpec], list[Rows]]:
    """Use the settings that were saved with the model in place of options that the user did not give."""
    first_spec, rows, token_defaults = with_saved_settings(specs[0], sets[0], row_tokenizer)
    token_defaults |= trained_token_options(first_spec)
    options = replace(
        request.options,
        tokens=with_token_defaults(request.options.tokens, token_defaults, request.spec, ""),
        target_tokens=with_token_defaults(request.options.target_tokens, token_defaults, request.spec, "target_"),
    )
    specs = [replace(spec, tokens=options.tokens) for spec in [first_spec, *specs[1:]]]
    job = request.jobs[0] if rows is sets[0] else replace(request.jobs[0], rows=rows.options)
    return replace(request, options=options, jobs=[job, *request.jobs[1:]]), specs, [rows, *sets[1:]]


def _tokenize(
    request: Request,
    job: Job,
    rows: Rows,
    spec: GradientSpec,
    row_tokenizer: ModelTokenizer,
    ranks: Ranks,
    cleanup: ExitStack,
) -> _Task:
    options = request.options
    tokens = options.target_tokens if job.is_target else options.tokens
    always_tokenize = options.overwrite or options.dry_run or request.spec_of(job, spec).follow
    examples, inputs = row_tokenizer.tokenize_unless_stored(
        rows, tokens, None if always_tokenize else job.out, ranks, cleanup
    )
    return _Task(job, examples, inputs, row_tokenizer.vocabulary_record)


def _choose_method(
    request: Request,
    specs: list[GradientSpec],
    training: _Task,
    rows: Rows,
    row_tokenizer: ModelTokenizer,
    cleanup: ExitStack,
) -> list[GradientSpec]:
    """Resolve --transform auto. If a run's record is used, replace the training rows' tokens with the recorded ones."""
    tokenizer, matches = row_tokenizer.tokenizer, None
    if specs[0].gradient.transform == "auto":
        existing = request.spec.stores.get(training.job.out)
        specs, matches = with_best_transform(specs, rows, training.examples, tokenizer, existing)
    if specs[0].follow or specs[0].uses_recorded_rows:
        specs[0], training.examples = with_followed_rows(specs[0], rows, training.examples, tokenizer, cleanup, matches)
        training.inputs = None  # the data file alone no longer determines the tokens
    return specs


def _collect_checkpoint(
    request: Request, collector: Collector, tasks: list[_Task], series: Sequence[Checkpoint], index: int
) -> None:
    """Write every set's missing rows at one checkpoint. `series` is empty if that is the only checkpoint."""
    options, ranks = request.options, collector.ranks
    probe = None
    if not series and not options.dry_run:
        with nullcontext() if ranks.sharded else ranks.share_errors():
            probe = take_probe(collector.model, collector.backend.forward)
    if _needs_fit(request, collector.spec):
        fit = _fit(request, collector, tasks, [collector.model.checkpoint_with(None, probe)])
        collector.transform = transform_from_fit(collector.spec, collector.model, ranks, fit)
        del fit  # it can be large, and the transform has its own copy
    checkpoint = collector.model.checkpoint_with(collector.transform, probe)
    if series and checkpoint != series[index]:
        raise GradattrError(f"{checkpoint.name} changed during the run. Wait until training has finished.")

    headers = [_make_header(request, collector, task, series or [checkpoint]) for task in tasks]
    for header in headers:
        collector.spec.check_like(header)
    if options.dry_run:
        _print_dry_run(collector, tasks, headers)
        return

    with ExitStack() as cleanup:
        writers = [
            _open_writer(request, collector, task, header, index, cleanup)
            for task, header in zip(tasks, headers, strict=True)
        ]
        for task, header, writer in zip(tasks, headers, writers, strict=True):
            _write_missing_rows(request, collector, task, header, writer)
            _finish(task, writer, ranks)


def _write_missing_rows(
    request: Request, collector: Collector, task: _Task, header: Header, writer: Writer | None
) -> None:
    ranks = collector.ranks
    missing = ranks.broadcast(len(writer.pending()) if writer else 0)
    if not missing:
        return
    task.computed = True
    with ranks.share_errors():
        if isinstance(task.examples, StoredExamples):
            task.examples = task.examples.tokenized()
        if ranks.first:
            announce_dense_cost(collector, math.ceil(missing / ranks.count))
    reducer = ProjectionReducer(collector.projectors, header.number_format)
    with collector.using_objective(request.spec_of(task.job, collector.spec).objective):
        collector.write(task.examples, _transform_for(task, collector), reducer, writer, task.job.out)


def _print_dry_run(collector: Collector, tasks: list[_Task], headers: list[Header]) -> None:
    with collector.ranks.share_errors():
        if collector.ranks.first:
            for task, header in zip(tasks, headers, strict=True):
                print(preview_set(task.job.out, task.examples, header))
            print(preview_parameters(collector.model))
            announce_dense_cost(collector, len(headers[0].checkpoints) * sum(len(task.examples) for task in tasks))


def _transform_for(task: _Task, collector: Collector) -> Transform | None:
    return collector.target_transform if task.job.is_target else collector.transform


def _needs_fit(request: Request, spec: GradientSpec) -> bool:
    unfitted = spec.gradient.transform in FITTED_TRANSFORMS and spec.fit is None and spec.like is None
    return unfitted and not request.options.dry_run


def _fit(request: Request, collector: Collector, tasks: list[_Task], checkpoints: Sequence[Checkpoint]) -> Arrays:
    """Fit the preconditioner (K-FAC or EK-FAC) on the training rows, or load the one that an earlier run fitted."""
    sets = [(task.job.out, task.examples, _make_header(request, collector, task, checkpoints)) for task in tasks]
    return load_or_fit(collector, sets, overwrite=request.options.overwrite)


def _open_writer(
    request: Request, collector: Collector, task: _Task, header: Header, index: int, cleanup: ExitStack
) -> Writer | None:
    """Open a store for writing at the checkpoint with this index. Ranks other than the first get None."""
    options, ranks, transform = request.options, collector.ranks, _transform_for(task, collector)
    # A large preconditioner is saved only once, with the first checkpoint of the training rows.
    saved_elsewhere = TRANSFORMS[header.transform].shares_fit and (index > 0 or not request.holds_rows(task.job))
    attachments = transform.attachments(keep=ranks.first) if transform and not saved_elsewhere else None
    with ranks.share_errors():
        if not ranks.first:
            return None
        writer = open_writer(
            task.job.out,
            header,
            hashes=task.examples.hashes,
            overwrite=options.overwrite,
            shard_rows=options.work.shard_rows,
            part=options.work.part_numbers(),
            attachments=attachments,
            checkpoint=index,
        )
        return cleanup.enter_context(writer)


def _make_header(request: Request, collector: Collector, task: _Task, checkpoints: Sequence[Checkpoint]) -> Header:
    """Describe how a set is collected, and check that all ranks agree on that."""
    spec = request.spec_of(task.job, collector.spec)
    projection = projection_of(collector.projectors, spec.gradient.seed)
    record: dict[str, Any] = task.examples.record() | {"inputs": task.inputs, "vocabulary": task.vocabulary}
    if spec.tokens.max_length is None and (existing := spec.stores.get(task.job.out)):
        keep_stored_max_length(record["token_options"], existing, task.examples)
    with collector.using_objective(spec.objective):
        settings = request.settings(task.job, spec)
        header = make_header(spec, collector.model, checkpoints, projection, record, settings, collector.identity)
        resumed = None if request.options.overwrite else spec.stores.get(task.job.out)
        header = with_probed_rows(with_reference_config(header, collector), collector, task.examples, resumed)
    check_same_on_all_ranks(collector.ranks, header, task.examples)
    return header


def _finish(task: _Task, writer: Writer | None, ranks: Ranks) -> None:
    """Finish the store if it has all its rows, and tell the user."""
    out = task.job.out
    with ranks.share_errors():
        task.store = writer.finish() if writer else None
    task.complete = ranks.broadcast(task.store is not None)
    if task.store is not None:
        size = f"{format_count(len(task.store), 'row')} x {', '.join(map(str, task.store.dims))}"
        note(f"Wrote {out}: {size}." if task.computed else f"{out} is already complete: {size}.")
    elif task.complete and Path(out).exists():  # other nodes need not see the first rank's disk
        task.store = open_store(out)
