"""A collection run, from opened rows to finished stores."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gradattr.collection.engine import build_engine
from gradattr.collection.filling import announce_dense_cost, fill
from gradattr.collection.preview import preview_parameters, preview_set
from gradattr.collection.record import describe, require_like, require_same_on_all_ranks
from gradattr.collection.request import Request
from gradattr.collection.state import load_transform, locate_state
from gradattr.collection.subject import open_subject, token_limits
from gradattr.collection.team import Team, assembled
from gradattr.console import counted, note
from gradattr.data import Rows, tokenise
from gradattr.models import choose_device, load_tokenizer, resolve_names
from gradattr.store import Store, Writer, open_store, open_writer


def run(request: Request, sets: list[Rows]) -> list[Store | None]:
    """Everything that can refuse comes first, for both sets, so that no gradient is computed in vain."""
    loading = resolve_names(request.options.loading)
    choose_device(loading.device)
    options = replace(request.options, loading=loading)
    jobs = [replace(job, options=replace(job.options, loading=loading)) for job in request.jobs]
    with assembled(options) as team, ExitStack() as stack:
        with team.together():
            vocabulary, context = token_limits(loading)
            state = locate_state(options)
            tokenizer = load_tokenizer(loading)
            examples = [
                stack.enter_context(
                    tokenise(rows, tokenizer, job.options.tokens, vocabulary=vocabulary, context=context)
                )
                for job, rows in zip(jobs, sets, strict=True)
            ]
        subject = stack.enter_context(open_subject(options, team))
        engine = build_engine(subject, options, team)
        transform = load_transform(request, state, subject, team)

        tasks = []
        for job, own in zip(jobs, examples, strict=True):
            own_transform = None if job.options.gradient.transform == "none" else transform
            header = describe(job, own, subject, engine, own_transform)
            require_same_on_all_ranks(team, header, own)
            require_like(request, header)
            attachments = own_transform.attachments(keep=team.ranks.first) if own_transform else None
            writer = None
            with team.together():
                if team.ranks.first and options.dry_run:
                    print(preview_set(job, own, header))
                elif team.ranks.first:
                    writer = open_writer(
                        job.out,
                        header,
                        hashes=own.hashes,
                        overwrite=options.overwrite,
                        shard_rows=options.work.shard_rows,
                        part=options.work.part_numbers(),
                        attachments=attachments,
                    )
                    stack.enter_context(writer)
            tasks.append((job.out, own, engine.with_transform(own_transform), writer))
        if options.dry_run:
            if team.ranks.first:
                print(preview_parameters(subject))
                announce_dense_cost(engine, sum(map(len, examples)))
            return [None] * len(jobs)

        stores = []
        for out, own, own_engine, writer in tasks:
            had_work = writer is not None and len(writer.pending()) > 0
            fill(writer, own, own_engine, team, out)
            stores.append(_finish(writer, team, out, had_work))
        return stores


def _finish(writer: Writer | None, team: Team, out: str, had_work: bool) -> Store | None:
    with team.together():
        store = writer.finish() if writer else None
    if not team.share(store is not None)[0]:
        note(f"{out}: this part is done. The store is complete once the other parts are.")
    elif store is None:
        # Other nodes need not see the first rank's disk.
        return open_store(out) if Path(out).exists() else None
    else:
        size = f"{counted(len(store), 'row')} x {', '.join(map(str, store.dims))}"
        note(f"Wrote {out}: {size}." if had_work else f"{out} is already complete: {size}.")
    return store
