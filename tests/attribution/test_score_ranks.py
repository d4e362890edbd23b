"""`score` on stores under torchrun, with two CPU ranks."""

from pathlib import Path

import numpy as np

from gradattr.store.reader import shard_rows_of
from tests.attribution.support import plain_store, reference
from tests.launch import launch
from tests.store.making import flip_byte, store_of, vectors_for


def test_ranks_read_separate_rows_and_share_their_scores_and_errors():
    rows, targets = vectors_for(203, 32), vectors_for(3, 32, seed=1)
    store_of("train", rows, number_format="float16")
    store_of("target", targets)
    store_of("other", vectors_for(3, 32, seed=2))
    location = shard_rows_of(plain_store("damaged", rows)).shards[0].vectors[32]
    flip_byte(location.file.path, location.offset + 100 * 32 * 4)
    Path("mine.csv").write_text("mine")

    output = launch(Path(__file__).with_name("score_on_ranks.py"), timeout=120).stdout

    assert output.count("203 training rows") == 1 and Path("mine.csv").read_text() == "mine"
    for name, metric in {"scores": "cosine", "again": "cosine", "influence": "influence", "dot": "dot"}.items():
        assert np.allclose(np.load(f"{name}.npy"), reference(rows, targets, metric), atol=1e-5)
    for rank in range(2):
        assert np.load(f"top-{rank}.npy").tolist() == np.argsort(-reference(rows, targets)[:, 1])[:10].tolist()
    for name in ("read", "read-by-command"):
        first, second = (np.load(f"{name}-{rank}.npy").tolist() for rank in range(2))
        assert sorted(first + second) == list(range(203)) and min(len(first), len(second)) > 60
