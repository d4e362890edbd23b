"""Each objective's time over that of the loss, on the same batches, for LoRA.

Where there is a reference, its forward pass is timed by itself too, with logits only where labelled.
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import DEVICE, MODEL, arguments, chat_rows, load, now, summed_row_losses

from gradattr.collection.collector import open_collector
from gradattr.collection.spec import GradientSpec
from gradattr.config.collect import CollectOptions, ObjectiveOptions
from gradattr.config.declare import parse
from gradattr.data import Batch
from gradattr.gradients.reducers import Project


def pair_batch(rows: list[dict[str, list[int]]], extra: int) -> Batch:
    """Two rows as one pair, which every objective takes. Direction runs one `extra` position."""
    width = max(len(row["input_ids"]) for row in rows) - 1 + extra
    ids, following = np.zeros((2, width), int), np.full((2, width), -100)
    for at, row in enumerate(rows):
        own = row["input_ids"][:width]
        ids[at, : len(own)] = own
        following[at, : len(row["labels"]) - 1] = row["labels"][1:]
    return Batch(np.zeros(1, int), ids, following, np.full(2, width), np.array([1, -1], np.float32))


if __name__ == "__main__":
    args = arguments(__doc__, rows=18).parse_args()
    rows, given = (
        sorted(chat_rows(args.data, args.rows, longest=200), key=lambda row: -len(row["input_ids"])),
        {"model": load(8, name=MODEL)},
    )
    options, ratios = parse(CollectOptions, given), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        open_collector(GradientSpec.from_options(options, given), options.work) as collector,
    ):
        np.save(vector := Path(folder, "v.npy"), np.ones(given["model"].config.hidden_size))
        reducer = Project(collector.projectors)

        def seconds(name: str, pair: list[dict[str, list[int]]]) -> float:
            batch = pair_batch(pair, name == "direction")
            with collector.differentiating(
                ObjectiveOptions(objective=name, direction=str(vector) if name == "direction" else None)
            ):
                start = now()
                collector.gradients.compute(batch, None, reducer, reducer.buffers(1, DEVICE))
                return now() - start

        seconds("direction", rows[:2])  # the self-check at the longest row
        for pair in zip(rows[::2], rows[1::2], strict=False):
            loss, start = seconds("loss", pair), now()
            with torch.no_grad(), given["model"].disable_adapter():
                summed_row_losses(given["model"], pair)
            reference = now() - start
            given["model"].requires_grad_(False)
            ratios.setdefault("the reference's forward pass", []).append(reference / loss)
            for name in ("margin", "direction", "dpo", "drift"):
                own = seconds(name, pair) - reference * (name in ("dpo", "drift"))
                ratios.setdefault(name, []).append(own / loss)
    for name, own in ratios.items():
        print(f"{name}: {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})")
    print("dpo and drift are given without the reference's forward pass.")
