"""Reads rows from Python objects: lists, data frames, `datasets` data sets and DataLoaders."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import zip_longest
from typing import Any

from gradattr.data.formats.text_files import RawRow
from gradattr.data.validation import MAX_NESTING, TOO_DEEP, BadRow
from gradattr.errors import GradattrError

_SCALARS = {str, int, float, bool, bytes, type(None)}
_IN_ORDER = "Row i of the result must be row i of the data, so pass one with shuffle=False and drop_last=False."


def object_reader(data: Any) -> Callable[[], Iterator[RawRow]]:
    """Check that `data` can be read repeatedly in a fixed order, and return a function that reads it."""
    if _is_instance(data, "torch.utils.data", "DataLoader"):
        _check_loader(data)
        return partial(_read_loader, data)
    if _is_instance(data, "datasets", "Dataset"):
        data = _without_tensor_format(data)
    if hasattr(data, "itertuples"):
        if not data.columns.is_unique:
            twice = data.columns[data.columns.duplicated()][0]
            raise GradattrError(f"The data frame has the column {twice!r:.40} more than once. Rename one.")
        data = data.to_dict("records")
    if isinstance(data, Iterator):
        raise GradattrError("The data is read more than once, which an iterator does not allow. Pass list(data).")
    if isinstance(data, (Mapping, set, frozenset, bytes)) or not (isinstance(data, Iterable) or _is_indexed(data)):
        raise GradattrError(
            "The data must be a path, a hub name, a list of rows, a Dataset or a DataLoader, "
            f"not <{type(data).__name__}>."
        )
    return partial(read_sequence, data)


def dataset_batches(data: Any) -> Callable[[], Iterator[Any]] | None:
    """Return a function that yields a data set's or data frame's rows as Arrow batches. None for other objects."""
    if _is_instance(data, "pandas", "DataFrame"):
        import pyarrow

        return lambda: iter(pyarrow.Table.from_pandas(data, preserve_index=False).to_batches())
    if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        visible = data if data.format["output_all_columns"] else data.select_columns(data.format["columns"])
        return lambda: (batch for table in visible.with_format("arrow").iter(1024) for batch in table.to_batches())
    return None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Like isinstance, without importing a slow or optional module. If it is not imported, it has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _without_tensor_format(data: Any) -> Any:
    """Turn off a data set's tensor format for nested columns.

    That format rounds 0.1 to float32, and turns 1 beside a null into 1.0, which would change the text of a tool call.
    """
    kind, visible = data.format["type"], data.format["columns"]
    if kind in (None, "custom"):
        return data
    if not data.format["output_all_columns"]:
        data = data.select_columns(visible)
    if kind in ("pandas", "polars", "arrow"):  # whose rows are tables
        return data.with_format(None)
    # The other columns keep their format, since stored fingerprints are of those numbers.
    flat = [column for column in visible if "struct<" not in str(data.data.schema.field(column).type)]
    return data.with_format(kind if flat else None, flat or None, True, **data.format["format_kwargs"])


def _is_indexed(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def read_sequence(data: Any) -> Iterator[RawRow]:
    rows = data if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
    for number, row in enumerate(rows, 1):
        yield RawRow(number, _convert_row(row))


def _convert_row(row: Any) -> Any:
    try:
        return _to_python(row, MAX_NESTING)
    except BadRow as fault:
        return fault


def _to_python(value: Any, levels: int) -> Any:
    """Convert arrays, tensors and tuples to lists at any depth, their scalars to Python's, and pandas.NA to None."""
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (list, tuple, Mapping)):
        return None if type(value).__name__ == "NAType" else value
    if not levels:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        return {_convert_key(key): _to_python(cell, levels - 1) for key, cell in value.items()}
    if _SCALARS.issuperset(map(type, value)):
        return list(value)
    return [_to_python(item, levels - 1) for item in value]


def _convert_key(key: Any) -> Any:
    return key.item() if hasattr(key, "item") else key


def _check_loader(loader: Any) -> None:
    """Refuse a DataLoader that does not yield every row once and in order."""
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
    is_random = isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), RandomSampler)
    if is_random or any(index != expected for index, expected in zip_longest(order, range(len(loader.dataset)))):
        raise GradattrError(f"This DataLoader shuffles, repeats or leaves out rows. {_IN_ORDER}")


def _read_loader(loader: Any) -> Iterator[RawRow]:
    count = 0
    for batch in loader:
        for row in _split_batch(batch):
            count += 1
            yield RawRow(count, _convert_row(row))
    if isinstance(loader.dataset, Sized) and count != len(loader.dataset):
        raise GradattrError(
            f"This DataLoader gave {count:,} rows for a data set of {len(loader.dataset):,}. "
            "Use a collate function that pads, and neither packs nor drops rows."
        )


def _split_batch(batch: Any) -> Iterator[dict[str, Any]]:
    """Yield a batch's rows without their padding, so that they do not depend on the batch size."""
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) not in (1, 2):
        raise GradattrError(
            "A DataLoader must give dicts with an input_ids tensor [rows, tokens], and optionally attention_mask "
            "and labels. For rows of text, pass its data set instead."
        )
    shape = batch["input_ids"].shape
    if len(shape) == 1:
        yield dict(batch)
        return
    mask = batch.get("attention_mask")
    if mask is not None and getattr(mask, "shape", None) != shape:
        raise GradattrError(f"A DataLoader's attention_mask must have the shape of its input_ids, {tuple(shape)}.")
    for index in range(shape[0]):
        unpadded = slice(None)
        if mask is not None:
            token_positions = [position for position, bit in enumerate(mask[index].tolist()) if bit]
            unpadded = slice(token_positions[0], token_positions[-1] + 1) if token_positions else slice(0)
        yield {
            key: value[index][unpadded] if getattr(value, "shape", None) == shape else value[index]
            for key, value in batch.items()
            if _is_indexed(value) and getattr(value, "ndim", None) != 0 and len(value) == shape[0]
        }
