"""Shows rows with the token scores that a trace saved, for its report and for `gradattr explain WORK`."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from gradattr.attribution.explain.explanation import Explanation, Explanations
from gradattr.attribution.token_scores import TokenScoreFile, TokenTexts
from gradattr.data import IGNORED

_PAIR_SIDES = ("chosen", "rejected")

ScoredText = tuple[tuple[str, float | None], ...]


class UnrolledExplanation(Explanation):
    """A row's unrolled score, split over the tokens that are predicted. It is not split by layer or by token read."""

    def headline(self) -> str:
        return f"Training row {self.row} has the unrolled score {self.score:+.3g}."


def scored_text(file: TokenScoreFile, rows: Sequence[int], tokenizer: Any) -> dict[int, ScoredText]:
    """Return each row as pieces of text with their scores. Text without a loss has None."""
    texts = {}
    for row, table in _token_tables(file, rows, tokenizer):
        pieces: list[tuple[str, float | None]] = []
        for side, frame in table.groupby("side", sort=False) if "side" in table else [("", table)]:
            pieces += [(f"\n{side}: ", None)] if side else []
            pieces += [(line.text, line.share if line.labelled else None) for line in frame.itertuples()]
        texts[row] = tuple(pieces)
    return texts


def explain_saved_rows(file: TokenScoreFile, rows: Sequence[int], tokenizer: Any) -> Explanations:
    """Explain rows of a trace that unrolled its run, without loading the model."""
    tables, explanations = dict(_token_tables(file, rows, tokenizer)), Explanations()
    for row in rows:
        score = float(file.row_scores[row])
        explanation = UnrolledExplanation(
            row=row,
            metric="unroll",
            score=score,
            token_score=score,
            unplaced=0.0,
            predicted=tables[row],
            tokens=tables[row].assign(share=np.nan),
            layers=pd.DataFrame({"share": []}, pd.Index([], name="layer")),
            modules=pd.DataFrame({"share": []}, pd.Index([], name="module")),
            transform="none",
            target="the flagged replies",
            by="predicted",
        )
        explanations.append(explanation)
    return explanations


def _token_tables(file: TokenScoreFile, rows: Sequence[int], tokenizer: Any) -> Iterator[tuple[int, pd.DataFrame]]:
    """Yield each row's number and a frame like `Explanation.predicted`, in the order of the file."""
    wanted, scored, decode = set(rows), file.read(rows), TokenTexts(tokenizer)
    for row, sequences in enumerate(islice(file.rows(), max(rows, default=-1) + 1)):
        if row not in wanted:
            continue
        frames = []
        for side, sequence in enumerate(sequences):
            labelled, shares = sequence.labels != IGNORED, np.zeros(len(sequence.ids))
            shares[labelled] = scored.score[(scored.row == row) & (scored.side == side)]
            columns = {"position": np.arange(len(shares)), "id": sequence.ids, "text": decode(sequence.ids)}
            side_column = {"side": _PAIR_SIDES[side]} if len(sequences) == 2 else {}
            frames.append(pd.DataFrame(side_column | columns | {"labelled": labelled, "share": shares}))
        yield row, pd.concat(frames, ignore_index=True)
