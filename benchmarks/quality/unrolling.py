"""How well `score --unroll` predicts retraining, beside other methods, and how long it takes.

    python -m benchmarks unrolling DATA WORK SETTING TASK...

DATA is as for `retraining`. `time`, `bfloat16` and `baselines` need the run that `scores` trains.

    scores      Trains on all rows, and scores them by unrolling.
    time        Times the training, and unrolling it for one target and for four.
    bfloat16    Unrolls again in bfloat16.
    baselines   Scores the rows by --follow, adam-scale and ekfac.
    tenth       Trains again many times, each time with a random tenth of the rows masked in place.
    reshuffled  Trains again on random halves of the rows, in another order.
    report      Prints the LDS and R² of the scores against each of those, and against the halves in WORK that
                `retraining` made for the same setting. It uses whatever is finished.
"""

import argparse
import dataclasses
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import gradattr
from benchmarks.quality import lds, retraining
from gradattr.attribution.unroll.sweep import Sweep
from gradattr.config.declare import parse
from gradattr.config.train import EvaluateOptions
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.evaluation_folder import EvaluationFolder
from gradattr.evaluation.experiment import open_experiment, read_experiment_data
from gradattr.evaluation.lds import rank_correlations

PYTHIA = retraining.SETTINGS["pythia"] | {"runs": 16, "targets": 8}
SETTINGS = {
    "smol-chat-1": retraining.SETTINGS["smol-chat-1"],
    "smol-chat-3": retraining.SETTINGS["smol-chat-3"],
    "pythia": PYTHIA,
    "pythia-gentle": PYTHIA | {"params": "full", "lr": 1e-5, "warmup": 0.1},
    "pythia-long": PYTHIA
    | {"params": "lora", "lr": 3e-4, "warmup": 0.1, "rows": 1024, "length": 32, "batch_size": 2, "runs": 12},
}
TARGETS = 24  # the first of those that the setting reports on
NOT_FOR_TRAINING = ("rows", "length", "targets", "runs", "report_on", "zero_weight")
BASELINES = ("follow", "adam-scale", "ekfac")
TASKS = ("scores", "time", "bfloat16", "baselines", "tenth", "reshuffled", "report")
QUICK = {"rows": 24, "targets": 3, "runs": 3}


def now() -> float:
    """On a CPU this is the process's own time, which other programs do not disturb."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def first_target(setting: str) -> int:
    return int(SETTINGS[setting]["report_on"].partition("-")[0]) - 1


def folder_of(work: Path, setting: str) -> Path:
    return work / f"{setting}-unrolling"


@contextmanager
def experiment_in(folder: Path, data: Path, setting: str, quick: bool):
    """Writes the setting's rows to the folder, and loads its model for training."""
    settings = SETTINGS[setting]
    if settings["model"] == retraining.PYTHIA:
        rows, targets = retraining.wikitext_chunks(data, settings.get("rows", 256), settings.get("length", 64))
    else:
        rows, targets = retraining.dolly_rows(data)
    rows, targets = rows[: QUICK["rows"] if quick else None], targets[first_target(setting) :]
    retraining.write_rows(folder, rows, targets[: QUICK["targets"] if quick else settings.get("targets", TARGETS)])
    given = {key: value for key, value in settings.items() if key not in NOT_FOR_TRAINING}
    given |= retraining.SHARED | {"micro_batch_size": settings["batch_size"], "out": str(folder / "truth")}
    given |= {"data": str(folder / "train.jsonl"), "target": str(folder / "targets.jsonl")}
    cache = EvaluationFolder(folder / "truth", "lds")
    with (
        read_experiment_data(parse(EvaluateOptions, given), set(given), cache) as tokenized,
        open_experiment(tokenized, cache, {}, {}) as experiment,
    ):
        yield experiment


def retrain(folder: Path, data: Path, setting: str, task: str, part: tuple[int, int], quick: bool) -> None:
    index, parts = part
    numbers = range(index - 1, QUICK["runs"] if quick else SETTINGS[setting]["runs"], parts)
    with (
        retraining.without_frozen_blocks(SETTINGS[setting]),
        experiment_in(folder / f"{task}-{index}", data, setting, quick) as experiment,
    ):
        rows, in_place = experiment.data.rows, task == "tenth"
        kept = len(rows) - round(len(rows) / 10) if in_place else len(rows) // 2
        runs = {f"subset-{number}": (draw(rows, kept, 0, number), 0 if in_place else number + 1) for number in numbers}
        experiment.train_missing(runs, zero_weight=in_place)


def unroll(folder: Path, setting: str, name: str, targets: int | None = None, dtype: str = "float32") -> float:
    """Saves the scores under `name` if they are for all targets. Returns the sweeps' seconds, without loading."""
    seconds, shares, run = [], [], Sweep.run

    def timed(*arguments):
        start = now()
        state = run(*arguments)
        seconds.append(now() - start)
        shares.append(state.damped_share)
        return state

    files = folder / "train.jsonl", folder / "targets.jsonl"
    options = {"attention": SETTINGS[setting].get("attention"), "dtype": dtype, "target_limit": targets}
    with patch.object(Sweep, "run", timed):
        scores = gradattr.score(*files, unroll=folder / "truth", target_memory=4, **options)
    damping = f"damping removed up to {max(shares):.1%} of the curvature"
    print(f"{setting}, {name}: {sum(seconds):.1f} s, saved as {scores.source.method.metric}; {damping}", flush=True)
    if targets is None:
        np.save(folder / f"{name}.npy", scores.matrix())
    return sum(seconds)


def score(folder: Path, data: Path, setting: str, quick: bool) -> None:
    with experiment_in(folder, data, setting, quick) as experiment:
        experiment.compute_baselines(trained=True)
    unroll(folder, setting, "unroll")


def measure_time(folder: Path, data: Path, setting: str, quick: bool) -> None:
    with experiment_in(folder, data, setting, quick) as experiment:
        start, count = now(), min(4, len(experiment.data.targets))
        experiment.retrainer.train(experiment.data.rows)
        training = now() - start
    one, several = (unroll(folder, setting, f"the first {targets}", targets) / training for targets in (1, count))
    ratios = f"one target takes {one:.2f}, and each further one {(several - one) / (count - 1):.2f}"
    print(f"{setting}: training takes {training:.1f} s. Over that, {ratios}.", flush=True)


def score_baselines(folder: Path, setting: str) -> None:
    for method in BASELINES:
        for metric, scores in lds.scores_of(folder, SETTINGS[setting], method).items():
            np.save(folder / f"{method}, {metric}.npy", scores)


@dataclasses.dataclass
class Truth:
    """The results of retraining. S counts subsets, R rows and T targets."""

    is_masked_SR: np.ndarray
    rise_ST: np.ndarray  # of each target's loss, over training on all rows

    @classmethod
    def read(cls, files: list[Path], rows: int, targets: slice, losses_of_all: np.ndarray) -> "Truth":
        subsets = [np.load(file) for file in files]
        is_masked_SR = np.stack([~np.isin(np.arange(rows), subset["rows"]) for subset in subsets])
        return cls(is_masked_SR, np.stack([subset["losses"][targets] - losses_of_all for subset in subsets]))

    def describe(self, scores_RT: np.ndarray, *, has_units: bool) -> str:
        predicted_ST = self.is_masked_SR @ scores_RT.astype(np.float64)
        estimate = rank_correlations({"": predicted_ST}, self.rise_ST)[""].estimate()
        text = f"LDS {estimate.value:.3f} ± {estimate.high - estimate.value:.3f}"
        if not has_units:
            return text
        # Nothing is fitted. The second figure forgives an error that is the same for all of a target's subsets.
        errors_ST, variance = predicted_ST - self.rise_ST, self.rise_ST.var(axis=0).mean()
        r2, centered = 1 - (errors_ST**2).mean() / variance, 1 - errors_ST.var(axis=0).mean() / variance
        return f"{text}, R² {r2:.3f} ({centered:.3f} with each target's mean error removed)"


def report(work: Path, setting: str) -> None:
    folder = folder_of(work, setting)
    methods = {file.stem: np.load(file) for file in sorted(folder.glob("scores/*.npy"))}
    if not methods:
        print(f"{setting}: no scores yet")
        return
    rows, count = next(iter(methods.values())).shape
    losses_of_all, start = np.load(folder / "scores/truth/all.npz")["losses"], first_target(setting)
    halves = "halves masked in place" if SETTINGS[setting].get("zero_weight") else "halves, batched again in order"
    truths = {
        "a tenth masked in place": (folder.glob("tenth-*/truth/subset-*.npz"), slice(None)),
        halves: (work.glob(f"{setting}/truth/subset-*[0-9].npz"), slice(start, start + count)),
        "halves, reshuffled": (folder.glob("reshuffled-*/truth/subset-*.npz"), slice(None)),
    }
    for title, (found, targets) in truths.items():
        if len(files := sorted(found)) > 1:
            truth = Truth.read(files, rows, targets, losses_of_all)
            print(f"{setting}, {title}, {len(files)} subsets and {count} targets:")
            for name, scores in methods.items():
                has_units = name.startswith("unroll") or name == "follow, dot"
                print(f"  {name:20}{truth.describe(scores, has_units=has_units)}", flush=True)
    if {"unroll", "unroll-bfloat16"} <= methods.keys():
        error = np.linalg.norm(methods["unroll-bfloat16"] - methods["unroll"]) / np.linalg.norm(methods["unroll"])
        print(f"{setting}: the scores in bfloat16 differ from those in float32 by {error:.1%} of their norm.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--part", nargs=2, type=int, default=(1, 1), help="I N: train only the I-th of N shares")
    parser.add_argument("--quick", action="store_true", help="use a few rows and targets, to check that it runs")
    given = parser.parse_args()
    folder = folder_of(given.work, given.setting)
    scored = folder / "scores"
    for task in given.tasks:
        if task == "scores":
            score(scored, given.data, given.setting, given.quick)
        elif task == "time":
            measure_time(scored, given.data, given.setting, given.quick)
        elif task == "bfloat16":
            unroll(scored, given.setting, "unroll-bfloat16", dtype="bfloat16")
        elif task == "baselines":
            score_baselines(scored, given.setting)
        elif task == "report":
            report(given.work, given.setting)
        else:
            retrain(folder, given.data, given.setting, task, given.part, given.quick)


if __name__ == "__main__":
    main()
