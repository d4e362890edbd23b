"""`--transform ekfac`, unprojected, beside kronfluence's EK-FAC influence on the same model and tokens."""

import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import gradattr
from benchmarks.peers.prediction import scores_of
from benchmarks.support.models import MODEL, load

# These have no bias, which kronfluence would join to its matrix, and no side that ekfac would cut into blocks.
PATTERN = r"layers\.2[89]\.self_attn\.\w+\.weight"
ROWS, TARGETS, TOKENS = 48, 8, 32


def measure(data: Path, work: Path, python: Path) -> dict[str, float]:
    folder = work / "oracle"
    load().save_pretrained(folder / "truth/checkpoint")
    ids = AutoTokenizer.from_pretrained(MODEL)((data / "wikitext2_valid.txt").read_text()[:20000])["input_ids"]
    rows = [{"input_ids": ids[at * TOKENS :][:TOKENS]} for at in range(ROWS + TARGETS)]
    for name, item in (("train", rows[:ROWS]), ("targets", rows[ROWS:])):
        (folder / f"{name}.tokens.jsonl").write_text("".join(json.dumps(row) + "\n" for row in item))
    theirs = scores_of(python, "kronfluence", "ekfac", folder, PATTERN, 0)["dot"]
    options = {"params": PATTERN, "transform": "ekfac", "ekfac_damping": 0.1, "projector": "none"}
    places = {"out": folder / "train", "target_out": folder / "targets"}
    stores = gradattr.collect(MODEL, rows[:ROWS], target=rows[ROWS:], **options, **places)
    ours = np.asarray(gradattr.score(*stores, metric="dot"), np.float64)
    return {
        "relative difference": float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)),
        "correlation": float(np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]),
    }
