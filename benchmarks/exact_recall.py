"""How much of the true top and bottom 10 `score --exact` recovers, on the stores that selection.py left.

The truth is every row's exact score at the first checkpoint. Running the command once for each target would compute
those same scores many times over, so there its choice of rows is run with the scores looked up. One aggregate goes
through the whole command. A rerun resumes.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mixture import SOURCES

import gradattr
from gradattr.attribution.exact.candidates import with_exact
from gradattr.attribution.exact.reranking import recompute
from gradattr.attribution.scores import Scores, compute_scores
from gradattr.models.ranks import ONE_PROCESS

TOP = 10
FIRST_CHECKPOINT = {"checkpoint_weights": "1,0"}


def report(title: str, projected: Scores, exact: Scores, truth: np.ndarray) -> None:
    truth, cells = truth.reshape(len(truth), -1), []
    for end, sign in ((Scores.top, -1), (Scores.bottom, 1)):
        true_rows = np.argsort(sign * truth, axis=0)[:TOP].T
        for scores in (projected, exact):
            found = sum(len({item.row for item in end(scores, at)} & set(rows)) for at, rows in enumerate(true_rows))
            cells.append(f"{found} / {true_rows.size}")
    computed = exact.errors().reshape(truth.shape) == 0
    gap = np.abs(np.asarray(exact).reshape(truth.shape) - truth)[computed].max()
    print(f"| {title} | {' | '.join(cells)} | {computed.sum(axis=0).mean():.0f} | {gap:.0e} |", flush=True)


def looked_up(projected: Scores, truth: np.ndarray) -> Scores:
    """Each target gets only the rows that it asked for, as if it had been scored alone."""
    scorer = SimpleNamespace(
        ranks=ONE_PROCESS,
        score=lambda rows, wanted: SimpleNamespace(scores=np.where(wanted, truth[rows], np.nan)),
    )
    source = projected.source
    return compute_scores(with_exact(source, recompute(scorer, source, [], TOP)), TOP, None, False)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path, help="the folder that selection.py worked in")
work = parser.parse_args().work

files = [work / f"{name}.jsonl" for name in ("pool", *SOURCES)]
options = {"checkpoints": work / "warmup", "transform": "adam", "chat_format": "plain"} | FIRST_CHECKPOINT
truth = np.asarray(gradattr.score(*files, exact=True, out=work / "truth.npy", **options))
stores = [work / "store", *(work / f"for-{name}" / "target" for name in SOURCES)]

print("| Ranking | Top, projected | Top, exact | Bottom, projected | Bottom, exact | Rows computed | Off by |")
projected = gradattr.score(*stores, **FIRST_CHECKPOINT)
report("each target", projected, looked_up(projected, truth), truth)
covered = np.abs(np.asarray(projected) - truth) <= 2 * projected.errors()

maths, code, _ = np.split(truth, len(SOURCES), axis=1)
options = {"aggregate": "mean", "weights": "1,-1"} | FIRST_CHECKPOINT
exact = gradattr.score(*stores[:3], exact=True, out=work / "reranked.npy", **options)
report("gsm8k's mean minus mbpp's", gradattr.score(*stores[:3], **options), exact, maths.mean(1) - code.mean(1))
print(f"{covered.mean():.1%} of the {covered.size:,} true cosines lie within two standard errors.")
