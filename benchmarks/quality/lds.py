"""Attribution methods against a ground truth that `retraining` has made: their LDS, and their cosines' error.

    python -m benchmarks lds WORK SETTING

Stores and scores stay in WORK, so a rerun resumes.
"""

import argparse
from pathlib import Path

import numpy as np

import gradattr
from benchmarks.quality.retraining import SETTINGS

SIGNS = {"proj_dim": 131072, "store_dtype": "int1"}  # 16 KB a row
METHODS = {
    "cosine": {"proj_dim": 8192},
    "adam-scale": {"transform": "adam-scale"} | SIGNS,
    "follow": {"follow": "truth"} | SIGNS,
    "kfac": {"transform": "kfac"} | SIGNS,
    "ekfac": {"bytes_per_row": 16384},
    "ekfac-whole": {"transform": "ekfac", "ekfac_damping": 0.1, "projector": "none"},
}
DIFFERENCES = [(name, "cosine") for name in ("follow", "adam-scale", "kfac", "ekfac")] + [("follow", "ekfac-whole")]


def stores_of(folder: Path, training: dict, method: str) -> tuple:
    options = {key: training.get(key) for key in ("model", "attention", "chat_format", "params")}
    options["dtype"] = "float32"
    options["adapter" if options["params"] == "lora" else "model"] = folder / "truth/checkpoint"
    options |= {"data": folder / "train.jsonl", "target": folder / "targets.jsonl"}
    options |= {"out": folder / method / "train", "target_out": folder / method / "targets"} | METHODS[method]
    return gradattr.collect(**options | ({"follow": folder / "truth"} if "follow" in options else {}))


def scores_of(folder: Path, training: dict, method: str) -> dict[str, np.ndarray]:
    files = {metric: folder / f"{method}/{metric}.npy" for metric in ("cosine", "dot")}
    if not all(map(Path.exists, files.values())):
        stores = stores_of(folder, training, method)
        for metric, file in files.items():
            gradattr.score(*stores, metric=metric, out=file)
    return {metric: np.load(file) for metric, file in files.items()}


def choosing_targets(setting: str) -> str:
    return f"1-{int(SETTINGS[setting]['report_on'].partition('-')[0]) - 1}"


def main(work: Path, setting: str, methods: list[str], errors: bool) -> None:
    folder, reported = work / setting, SETTINGS[setting]["report_on"]
    chosen, choosing = {}, choosing_targets(setting)
    for method in methods:
        scores = scores_of(folder, SETTINGS[setting], method)
        tried, both = (
            gradattr.evaluate("lds", out=folder / "truth", scores=scores, report_on=item).estimates
            for item in (choosing, reported)
        )
        metric = "cosine" if method == "cosine" else max(scores, key=lambda metric: tried[metric].value)
        chosen[method] = scores[metric]
        figures = ", ".join(f"{item} {both[item].value:.3f} ({tried[item].value:.3f})" for item in scores)
        print(f"{method}: {figures}; by those in brackets, on the other targets, {metric} is chosen", flush=True)
    print(result := gradattr.evaluate("lds", out=folder / "truth", scores=chosen, report_on=reported))
    for first, second in DIFFERENCES:
        if {first, second} <= chosen.keys():
            print(f"{first} - {second}: {np.round(result.difference(first, second), 3)}")
    for other in ("ekfac", "ekfac-whole"):
        if {"kfac", other} <= chosen.keys():
            print(f"kfac / {other}: {np.round(result.ratio('kfac', other), 3)}", flush=True)
    for method in ("ekfac", "cosine") if errors else ():
        print(
            gradattr.evaluate("projection", store=stores_of(folder, SETTINGS[setting], method)[0], sample=16),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--errors", action="store_true", help="also measure the error of projected cosines")
    main(**vars(parser.parse_args()))
