"""Attribution methods against a ground truth that lds.py has made: their LDS, and their cosines' error.

    python benchmarks/methods.py WORK pythia|smol|selection

Stores and scores stay in WORK, so a rerun resumes. For selection, give the score file that this names to lds.py.
"""

import argparse
from pathlib import Path

import numpy as np
from lds import SETTINGS

import gradattr

METHODS = {
    "preset": {"bytes_per_row": 16384},
    "cosine": {"proj_dim": 8192},
    "ekfac-whole": {"transform": "ekfac", "ekfac_damping": 0.1, "projector": "none"},
}


def stores_of(folder: Path, setting: str, method: str) -> tuple:
    options = {key: SETTINGS[setting].get(key) for key in ("model", "attention", "chat_format", "params")}
    if setting != "selection":
        options["adapter" if options["params"] == "lora" else "model"] = folder / "truth/checkpoint"
    options |= {"data": folder / "train.jsonl", "target": folder / "targets.jsonl"}
    options |= {"out": folder / method / "train", "target_out": folder / method / "targets"}
    return gradattr.collect(**options | METHODS[method])


def main(work: Path, setting: str) -> None:
    folder = work / setting
    if setting == "selection":
        gradattr.score(*stores_of(folder, setting, "preset"), out=folder / "preset.npy")
        print(folder / "preset.npy")
        return
    stores = {method: stores_of(folder, setting, method) for method in METHODS}
    scores = {method: np.asarray(gradattr.score(*own)) for method, own in stores.items()}
    scores["ekfac-whole, dot"] = np.asarray(gradattr.score(*stores["ekfac-whole"], metric="dot"))
    scores["preset, dot"] = np.asarray(gradattr.score(*stores["preset"], metric="dot"))
    result = gradattr.evaluate("lds", out=folder / "truth", scores=scores, report_on=SETTINGS[setting]["report_on"])
    print(result)
    for other in ("bm25", "cosine"):
        print(f"preset - {other}: {np.round(result.difference('preset', other), 3)}")
    for other in ("ekfac-whole", "ekfac-whole, dot"):
        print(f"preset / {other}: {np.round(result.ratio('preset', other), 3)}", flush=True)
    for method in ("preset", "cosine"):
        print(gradattr.evaluate("projection", store=stores[method][0], sample=16), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("setting", choices=SETTINGS)
    main(**vars(parser.parse_args()))
