"""Formats what `collect --dry-run` prints, and warns of the time that a dense projection will take."""

import re
from collections import Counter

from tqdm import tqdm

from gradattr.collection.collector import Collector
from gradattr.collection.loaded_model import LoadedModel
from gradattr.data import Examples
from gradattr.models import named_weights
from gradattr.models.distributed.sharded import unflatten_fsdp1
from gradattr.store.header import Header
from gradattr.store.write_plan import bytes_needed
from gradattr.utils.console import format_bytes, format_count, note, printable
from projectors import Rademacher

_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 1600


def preview_set(out: str, examples: Examples, header: Header) -> str:
    """Show the first rows with their labelled tokens marked, and the disk space that the store will need."""
    lines = [f"{printable(out)}: {examples.summary()}", "Tokens between ⟦ and ⟧ carry the loss."]
    for row in range(min(_ROWS_SHOWN, len(examples))):
        text = examples.marked(row)
        if len(text) > _CHARACTERS_SHOWN:
            half = _CHARACTERS_SHOWN // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        lines += ["", f"--- row {row}", text]
    dims = " + ".join(f"{dim:,}" for dim in header.projection.dims)
    needed = format_bytes(bytes_needed(header, len(examples), out))
    return "\n".join([*lines, "", f"Disk needed: {needed}, for {dims} numbers a row.", ""])


def preview_parameters(model: LoadedModel) -> str:
    """List the parameters whose gradients are collected. The same parameter in each layer is listed once."""
    if not model.selection.shapes:
        return "Parameters: none, since hidden states are stored."
    kinds = Counter((re.sub(r"\.\d+\.", ".N.", name), shape) for name, shape in model.selection.shapes.items())
    weights = model.selection.numel
    with unflatten_fsdp1(model.module):
        total = format_count(len(named_weights(model.module)), "tensor")
    lines = [
        f"Parameters: {len(model.selection.shapes):,} of the model's {total}, with {format_count(weights, 'weight')}"
    ]
    return "\n".join(lines + [f"{count:6} x {printable(name)} {list(shape)}" for (name, shape), count in kinds.items()])


def announce_dense_cost(collector: Collector, rows: int) -> None:
    """Tell the user how long --projector rademacher will take for this many rows, if it is used."""
    dense = [projector for projector in collector.projectors if isinstance(projector, Rademacher)]
    if dense:
        seconds = sum(projector.estimate_seconds(rows, collector.model.device) for projector in dense)
        note(f"The dense projection alone will take about {tqdm.format_interval(seconds)}; the sketch needs far less.")
