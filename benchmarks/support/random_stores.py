"""Writes stores of random rows, at about the speed of the disk."""

from pathlib import Path

import numpy as np

from gradattr.store.header import Checkpoint, Header, Projection
from gradattr.store.number_formats import NUMBER_FORMATS, LowBit, Quantized
from gradattr.store.shard import RowFacts
from gradattr.store.writer import open_writer

_BATCH_ROWS = 1024


def random_header(dim: int, number_format: str) -> Header:
    return Header(
        features="gradient",
        checkpoints=(Checkpoint("random", None, None, {}, "random", None),),
        parameters=(),
        projection=Projection("sketch", 1, 0, (dim,), ("",)),
        transform="none",
        number_format=number_format,
        tokenizer=None,
        data={},
        settings={},
        fixed={},
    )


def write_random_store(out: Path, count: int, header: Header) -> None:
    """Write `count` different Gaussian rows, each with a line of text.

    Rows are windows on one stream of random numbers, which is much quicker than drawing each. For a low-bit format the
    stream is quantized once, and all rows get its scale.
    """
    (dim,), number_format = header.projection.dims, NUMBER_FORMATS[header.number_format]
    stream = np.random.default_rng(count).standard_normal(8 * count + dim, np.float32)
    if is_low_bit := isinstance(number_format, LowBit):
        codes, scale, norm, rounding = number_format.on_device(stream[None], np)
        columns, stream = (scale, norm * (dim / len(stream)) ** 0.5, rounding), codes[0]
    windows = np.lib.stride_tricks.sliding_window_view(stream, number_format.width(dim))
    with open_writer(out, header, hashes=np.arange(count), overwrite=False, shard_rows=None) as writer:
        for start in range(0, count, _BATCH_ROWS):
            rows = np.arange(start, min(start + _BATCH_ROWS, count))
            vectors = windows[start : start + len(rows)]
            if is_low_bit:
                vectors = Quantized(vectors, *(column.repeat(len(rows)) for column in columns))
            texts = [f"Row {row}. " + "Some words. " * 20 for row in rows.tolist()]
            writer.add(rows, {dim: vectors}, RowFacts(*np.zeros((6, len(rows)), int), rows, texts))
        writer.finish()
