"""What --dry-run prints."""

import math
import re
from collections import Counter

from gradattr.collection.request import Job
from gradattr.collection.subject import Subject
from gradattr.console import byte_size, counted, printable
from gradattr.data import Examples
from gradattr.models import named_weights
from gradattr.models.sharded import with_plain_parameters
from gradattr.store import Header, bytes_needed

_ROWS_SHOWN = 3
_CHARACTERS_SHOWN = 1600


def preview_set(job: Job, examples: Examples, header: Header) -> str:
    lines = [f"{printable(job.out)}: {examples.summary()}", "Tokens between ⟦ and ⟧ carry the loss."]
    for row in range(min(_ROWS_SHOWN, len(examples))):
        text = examples.marked(row)
        if len(text) > _CHARACTERS_SHOWN:
            half = _CHARACTERS_SHOWN // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        lines += ["", f"--- row {row}", text]
    dims = " + ".join(f"{dim:,}" for dim in header.projection.dims)
    needed = byte_size(bytes_needed(header, len(examples), job.out))
    return "\n".join([*lines, "", f"Disk needed: {needed}, for {dims} numbers a row.", ""])


def preview_parameters(subject: Subject) -> str:
    if not subject.selection.shapes:
        return "Parameters: none, since hidden states are stored."
    kinds = Counter((re.sub(r"\.\d+\.", ".N.", name), shape) for name, shape in subject.selection.shapes.items())
    weights = sum(map(math.prod, subject.selection.shapes.values()))
    with with_plain_parameters(subject.model):
        total = counted(len(named_weights(subject.model)), "tensor")
    lines = [f"Parameters: {len(subject.selection.shapes):,} of the model's {total}, with {counted(weights, 'weight')}"]
    return "\n".join(lines + [f"{count:6} x {printable(name)} {list(shape)}" for (name, shape), count in kinds.items()])
