"""A collection run, from opened rows to finished stores."""

from contextlib import ExitStack
from dataclasses import replace

from gradattr.collection.engine import build_engine
from gradattr.collection.filling import announce_dense_cost, fill
from gradattr.collection.preview import preview_parameters, preview_set
from gradattr.collection.record import describe, require_like
from gradattr.collection.request import Request
from gradattr.collection.state import load_transform, locate_state
from gradattr.collection.subject import open_subject, token_limits
from gradattr.console import counted, note
from gradattr.data import Rows, tokenise
from gradattr.models import choose_device, load_tokenizer, resolve_names
from gradattr.store import Store, Writer, open_writer


def run(request: Request, sets: list[Rows]) -> list[Store | None]:
    """Everything that can refuse comes first, for both sets, so that no gradient is computed in vain."""
    loading = resolve_names(request.options.loading)
    choose_device(loading.device)
    options = replace(request.options, loading=loading)
    jobs = [replace(job, options=replace(job.options, loading=loading)) for job in request.jobs]
    vocabulary, context = token_limits(loading)
    state = locate_state(options)
    tokenizer = load_tokenizer(loading)
    with ExitStack() as stack:
        examples = [
            stack.enter_context(tokenise(rows, tokenizer, job.options.tokens, vocabulary=vocabulary, context=context))
            for job, rows in zip(jobs, sets, strict=True)
        ]
        subject = stack.enter_context(open_subject(options))
        engine = build_engine(subject, options)
        transform = load_transform(request, state, subject, engine.device)

        tasks = []
        for job, own in zip(jobs, examples, strict=True):
            own_transform = None if job.options.gradient.transform == "none" else transform
            header = describe(job, own, subject, engine, own_transform)
            require_like(request, header)
            if options.dry_run:
                print(preview_set(job, own, header))
                continue
            writer = open_writer(
                job.out,
                header,
                hashes=own.hashes,
                overwrite=options.overwrite,
                shard_rows=options.work.shard_rows,
                part=options.work.part_numbers(),
                attachments=own_transform.attachments() if own_transform else None,
            )
            tasks.append((job.out, own, engine.with_transform(own_transform), stack.enter_context(writer)))
        if options.dry_run:
            print(preview_parameters(subject))
            announce_dense_cost(engine, sum(map(len, examples)))
            return [None] * len(jobs)

        stores = []
        for out, own, own_engine, writer in tasks:
            had_work = len(writer.pending()) > 0
            fill(writer, own, own_engine, out)
            stores.append(_finish(writer, out, had_work))
        return stores


def _finish(writer: Writer, out: str, had_work: bool) -> Store | None:
    store = writer.finish()
    if store is None:
        note(f"{out}: this part is done. The store is complete once the other parts are.")
    else:
        size = f"{counted(len(store), 'row')} x {', '.join(map(str, store.dims))}"
        note(f"Wrote {out}: {size}." if had_work else f"{out} is already complete: {size}.")
    return store
