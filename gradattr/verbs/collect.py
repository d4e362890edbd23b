import os
from typing import Any

from gradattr.collection.request import read_request
from gradattr.data import open_rows
from gradattr.options.collect import CollectOptions
from gradattr.verbs.inputs import command


@command(CollectOptions)
def collect(model: Any = None, data: Any = None, **options: Any) -> Any:
    """Project each row's gradient into a store.

    Returns the store, or with both `data` and `target` a tuple of them. In place of a store comes None after a
    dry run, or while other parts are unfinished. A live model is given back as it was.
    """
    try:
        request = read_request({"model": model, "data": data, **options})
        earlier = {out: header.data for out, header in request.spec.stores.items()}
        sets = [open_rows(job.data, job.rows, prefix=job.prefix, earlier=earlier.get(job.out)) for job in request.jobs]
    except Exception as error:
        # torchrun stops the ranks of its own node, but not those of the others.
        if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
            from gradattr.models.ranks import tell_other_ranks

            tell_other_ranks(error)
        raise
    # Only now is torch imported, which takes seconds.
    from gradattr.collection.run import collect_sets

    stores = collect_sets(request, sets)
    return stores[0] if len(stores) == 1 else tuple(stores)
