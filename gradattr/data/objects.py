"""Rows that are already in Python: lists, data sets, data frames and torch DataLoaders."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import zip_longest
from typing import Any

from gradattr.data.records import Record, Source
from gradattr.errors import GradattrError

_IN_ORDER = "Row i of the result must be row i of the data, so pass one with shuffle=False and drop_last=False."


def object_source(data: Any) -> Source:
    name = f"<{type(data).__name__}>"
    # If torch was never imported, this cannot be one of its loaders.
    if "torch" in sys.modules and isinstance(data, sys.modules["torch"].utils.data.DataLoader):
        _check_loader(data)
        return Source(name, None, partial(_read_loader, data))
    if hasattr(data, "itertuples"):
        data = data.to_dict("records")
    if isinstance(data, Iterator):
        raise GradattrError("The data is read more than once, which an iterator does not allow. Pass list(data).")
    if isinstance(data, (Mapping, set, frozenset, bytes)) or not (isinstance(data, Iterable) or _is_indexed(data)):
        raise GradattrError(
            f"The data must be a path, a hub name, a list of rows, a Dataset or a DataLoader, not {name}."
        )
    return Source(name, None, partial(read_sequence, data))


def _is_indexed(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def read_sequence(data: Any) -> Iterator[Record]:
    rows = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
    for number, row in enumerate(rows, 1):
        yield number, {key: _plain(value) for key, value in row.items()} if isinstance(row, Mapping) else row


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_loader(loader: Any) -> None:
    from torch.utils.data import IterableDataset, RandomSampler

    if loader.drop_last:
        raise GradattrError(f"This DataLoader drops its last batch. {_IN_ORDER}")
    streamed = isinstance(loader.dataset, IterableDataset)
    if loader.num_workers > 1 and (streamed or not loader.in_order):
        raise GradattrError("This DataLoader's workers mix the order of its rows. Pass one with num_workers=0.")
    if streamed:
        return
    order = loader.sampler if loader.batch_sampler is None else (i for batch in loader.batch_sampler for i in batch)
    # A random order can be the right one by chance, and differ on the next pass.
    random = isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), RandomSampler)
    if random or any(index != wanted for index, wanted in zip_longest(order, range(len(loader.dataset)))):
        raise GradattrError(f"This DataLoader shuffles, repeats or leaves out rows. {_IN_ORDER}")


def _read_loader(loader: Any) -> Iterator[Record]:
    count = 0
    for batch in loader:
        for row in _unbatched(batch):
            count += 1
            yield count, row
    if isinstance(loader.dataset, Sized) and count != len(loader.dataset):
        raise GradattrError(
            f"This DataLoader gave {count:,} rows for a data set of {len(loader.dataset):,}. "
            "Use a collate function that pads, and neither packs nor drops rows."
        )


def _unbatched(batch: Any) -> Iterator[dict[str, Any]]:
    """Rows without their padding, so that they do not depend on the batch size."""
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) not in (1, 2):
        raise GradattrError(
            "A DataLoader must give dicts with an input_ids tensor [rows, tokens], and optionally attention_mask "
            "and labels. For rows of text, pass its data set instead."
        )
    shape = batch["input_ids"].shape
    if len(shape) == 1:
        yield {key: _plain(value) for key, value in batch.items()}
        return
    mask = batch.get("attention_mask")
    if mask is not None and getattr(mask, "shape", None) != shape:
        raise GradattrError(f"A DataLoader's attention_mask must have the shape of its input_ids, {tuple(shape)}.")
    for index in range(shape[0]):
        real = [place for place, bit in enumerate(mask[index].tolist()) if bit] if mask is not None else None
        kept = slice(None) if real is None else slice(real[0], real[-1] + 1) if real else slice(0)
        yield {
            key: _plain(value[index][kept] if getattr(value, "shape", None) == shape else value[index])
            for key, value in batch.items()
            if _is_indexed(value) and getattr(value, "ndim", None) != 0 and len(value) == shape[0]
        }
