"""Turns the numbers of a `ScoreSplit` into an `Explanation`: tables of shares by token, layer and kind of module."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from gradattr.attribution.explain.explanation import Explanation
from gradattr.attribution.explain.score_split import ScoreSplit
from gradattr.attribution.token_scores import TokenTexts
from gradattr.data import IGNORED, Examples

# Splits a parameter's name, such as model.layers.3.mlp.up_proj.weight, into its block and the rest.
_BLOCK_AND_REST = re.compile(r"(.*?\.\d+)\.(.+)")
_PARAMETER_SUFFIX = re.compile(r"(\.lora_\w+)?(\.(weight|bias))?$")


def build_explanation(
    split: ScoreSplit, example: Examples, tokenizer: Any, *, row: int, metric: str, transform: str, target: str, by: str
) -> Explanation:
    """Explain training row number `row`, whose tokens are in `example`. `target` is a description for display."""
    texts = TokenTexts(tokenizer)
    return Explanation(
        row=row,
        metric=metric,
        score=sum(split.by_parameter.values()),
        token_score=split.token_score,
        unplaced=split.unplaced,
        tokens=_token_table(example, texts, split.by_position),
        predicted=_token_table(example, texts, split.by_prediction),
        layers=_sum_parameters(split, "layer", _layer_of),
        modules=_sum_parameters(split, "module", _module_of),
        transform=transform,
        target=target,
        by=by,
    )


def _token_table(example: Examples, texts: TokenTexts, shares: np.ndarray) -> pd.DataFrame:
    """Return a line for each token of the row's one sequence, or of both sequences of a preference pair."""
    sequences, frames = example.sequences(0), []
    for index, (ids, labels, _) in enumerate(sequences):
        frame = pd.DataFrame(
            {
                "position": np.arange(len(ids)),
                "id": ids,
                "text": texts(ids),
                "labelled": labels != IGNORED,
                # Tokens after the last prediction are never run through the model, so their share is 0.
                "share": np.pad(shares[index], (0, len(ids)))[: len(ids)],
            }
        )
        if len(sequences) == 2:
            frame.insert(0, "side", ("chosen", "rejected")[index])
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def _sum_parameters(split: ScoreSplit, title: str, group_of: Callable[[str], str]) -> pd.DataFrame:
    """Return a table with the total share of each group of parameters."""
    totals: dict[str, float] = defaultdict(float)
    for name, share in split.by_parameter.items():
        totals[group_of(name)] += share
    return pd.DataFrame({"share": list(totals.values())}, pd.Index(list(totals), name=title))


def _layer_of(name: str) -> str:
    block = _BLOCK_AND_REST.fullmatch(name)
    return block[1] if block else _PARAMETER_SUFFIX.sub("", name)


def _module_of(name: str) -> str:
    block = _BLOCK_AND_REST.fullmatch(name)
    return _PARAMETER_SUFFIX.sub("", block[2] if block else name)
