"""Finding a fit that is kept once, with the training rows, from any store that was made with it."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.array_record import attachments_digest
from gradattr.store.reader import Store, open_store, read_header


def read_fit(like: str | Store) -> dict[str, np.ndarray]:
    """Targets name the store that holds it. If that has moved with them, it is found beside them."""
    store = open_store(like)
    header = read_header(store)
    named = Path(header.settings.get("fit") or store.path)
    for place in dict.fromkeys([named, store.path.with_name(named.name)]):
        with suppress(*([GradattrError] if "fit" in header.settings else [])):
            fit = open_store(place).checkpoint(0).attachments
            if attachments_digest(fit) == header.checkpoints[0].optimizer:
                return fit
    raise GradattrError(
        f"{store.path} needs the fit of {header.transform} that was kept in {named}, and it is not there. "
        "Name the store of the training rows instead."
    )
