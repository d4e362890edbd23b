"""Run by test_score_ranks.py under torchrun, in a folder with the stores `train`, `damaged`, `target` and `other`."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from gradattr.store.shard import Shard

rank, read, rows_read = int(os.environ["RANK"]), Shard.read, set()


def record_read(shard, dim, ranges):
    if "train" in shard.tensors.path.parts:
        rows_read.update(row for start, stop in ranges for row in shard.rows[start:stop].tolist())
    return read(shard, dim, ranges)


if rank == 0:  # a script may score on one rank alone
    gradattr.score("train", "target")
dist.init_process_group("gloo")
os.environ["OMP_NUM_THREADS"] = str(1 + rank)
with (
    patch("gradattr.store.shard.BLOCK_BYTES", 1000),
    patch("gradattr.attribution.from_stores.scoring.MIN_SCAN_NUMBERS", 0),
    patch("gradattr.attribution.scores.MAX_KEPT_BYTES", 0),
):
    with patch.object(Shard, "read", record_read):
        scores = gradattr.score("train", "target", parallel="ddp", out="scores.npy")
    np.save(f"read-{rank}.npy", sorted(rows_read))
    np.save(f"top-{rank}.npy", [item.row for item in scores.top(1)])
    if rank == 1:  # scores that were not kept are computed again without the other rank
        np.save("again.npy", np.asarray(scores))

    for train, target, out, cause in [
        ("damaged", "target", None, "checksum"),
        ("train", "target", "mine.csv", "mine.csv"),
        (["train", "missing"][rank], "target", None, "missing"),
        ("train", ["target", "other"][rank], None, "Rank"),
    ]:
        with pytest.raises(GradattrError, match=cause):
            gradattr.score(train, target, parallel="ddp", out=out)

    gradattr.score("train", "target", metric="influence", parallel="ddp", out="influence.npy")
    rows_read.clear()
    with patch.object(Shard, "read", record_read):
        main(["score", "train", "target", "--metric", "dot", "--out", "dot.npy"])
    np.save(f"read-by-command-{rank}.npy", sorted(rows_read))
dist.destroy_process_group()
