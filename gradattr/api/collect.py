"""The `gradattr collect` command."""

import os
from typing import Any

from typing_extensions import Unpack

from gradattr.collection.request import read_request
from gradattr.config.collect import CollectOptions
from gradattr.config.keywords import CollectKeywords
from gradattr.data import open_rows
from gradattr.workflows.command_wrapper import command


@command(CollectOptions)
def collect(model: Any = None, data: Any = None, **options: Unpack[CollectKeywords]) -> Any:
    """Compute each row's gradient, project it, and write the vectors to a store.

    Args:
        model: A hub name, a folder or a live model. A live model is unchanged afterwards.
        data: The training rows: a file, a folder, a hub name, a Dataset or a list of dicts.
        target: Rows to score the training rows against, which get a store of their own.
        out: Where the store is written. Running the same call again resumes it.

    Returns:
        The store, or a tuple of stores if there are several sets. A store is None after a dry run, or while other
        parts are unfinished.

    Example:
        train, target = gradattr.collect("my-model", "train.jsonl", target="target.jsonl")
    """
    try:
        request = read_request({"model": model, "data": data, **options})
        data_records = {out: header.data for out, header in request.spec.stores.items()}
        sets = [
            open_rows(job.data, job.rows, prefix=job.prefix, earlier=data_records.get(job.out)) for job in request.jobs
        ]
    except Exception as error:
        # torchrun stops the ranks of its own node, but not those of the others.
        if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
            from gradattr.models.distributed.ranks import report_early_error

            report_early_error(error)
        raise
    # torch takes seconds to import, so that waits until the options and files have been checked.
    from gradattr.collection.collect import collect_sets

    stores = collect_sets(request, sets)
    return stores[0] if len(stores) == 1 else tuple(stores)
