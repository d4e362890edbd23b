"""Whether a row-times-column form of Adam's scale, which could act on a gradient's factors, predicts as well.

    python benchmarks/factored_scale.py WORK

It uses the pythia ground truth of lds.py, with whole gradients and the moments of its last step.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from lds import SETTINGS
from safetensors.numpy import load_file

import gradattr


def scales(second: np.ndarray, step: int) -> dict[str, np.ndarray]:
    """1 / r. The first product is Adafactor's, and the second fits the logarithm."""
    root = np.sqrt(second / (1 - 0.999**step)) + 1e-8
    squares, logs = root**2, np.log(root)
    return {
        "none": np.ones_like(root),
        "adam-scale": 1 / root,
        "rows x columns": (np.outer(squares.mean(1), squares.mean(0)) / squares.mean()) ** -0.5,
        "rows x columns, geometric": np.exp(logs.mean() - logs.mean(1)[:, None] - logs.mean(0)),
    }


def main(work: Path) -> None:
    folder, setting = work / "pythia", SETTINGS["pythia"]
    checkpoint = folder / "truth/checkpoint"
    index = json.loads((checkpoint / "optimizer/moments.json").read_text())
    moments = load_file(checkpoint / "optimizer" / index["files"][0])
    options = {key: setting[key] for key in ("attention", "params")} | {"projector": "none"}
    places = {"out": folder / "whole/train", "target_out": folder / "whole/targets"}
    stores = gradattr.collect(checkpoint, folder / "train.jsonl", target=folder / "targets.jsonl", **options, **places)
    names = [name for name, _ in stores[0].header.parameters]
    by_name = [scales(moments[f"{name}:exp_avg_sq"], index["parameters"][name]["step"]) for name in names]
    (train, targets), scores = map(np.asarray, stores), {}
    for form in by_name[0]:
        root = np.sqrt(np.concatenate([own[form].ravel() for own in by_name]), dtype=np.float32)
        scores[form] = np.asarray(gradattr.score(train * root, targets * root))
    print(result := gradattr.evaluate("lds", out=folder / "truth", scores=scores, report_on=setting["report_on"]))
    for form in list(scores)[2:]:
        print(f"{form} - adam-scale: {np.round(result.difference(form, 'adam-scale'), 3)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    main(**vars(parser.parse_args()))
