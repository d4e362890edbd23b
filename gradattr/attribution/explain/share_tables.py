"""Turns the numbers of a `ScoreSplit` into an `Explanation`: tables of shares by token, layer and kind of module."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from gradattr.attribution.explain.explanation import Explanation
from gradattr.attribution.explain.score_split import ScoreSplit
from gradattr.data import IGNORED, Examples

# Splits a parameter's name, such as model.layers.3.mlp.up_proj.weight, into its block and the rest.
_BLOCK_AND_REST = re.compile(r"(.*?\.\d+)\.(.+)")
_PARAMETER_SUFFIX = re.compile(r"(\.lora_\w+)?(\.(weight|bias))?$")
# If this many tokens in a row do not complete a character, the text is taken to be invalid.
_MAX_PARTIAL_TOKENS = 16


def build_explanation(
    split: ScoreSplit, example: Examples, tokenizer: Any, *, row: int, metric: str, transform: str, target: str, by: str
) -> Explanation:
    """Explain training row number `row`, whose tokens are in `example`. `target` is a description for display."""
    return Explanation(
        row=row,
        metric=metric,
        score=split.score,
        token_score=split.token_score,
        unplaced=split.unplaced,
        tokens=_token_table(example, tokenizer, split.by_position),
        predicted=_token_table(example, tokenizer, split.by_prediction),
        layers=_sum_parameters(split, "layer", _layer_of),
        modules=_sum_parameters(split, "module", _module_of),
        transform=transform,
        target=target,
        by=by,
    )


def _token_table(example: Examples, tokenizer: Any, shares: np.ndarray) -> pd.DataFrame:
    """Return a line for each token of the row's one sequence, or of both sequences of a preference pair."""
    sequences, frames = example.sequences(0), []
    for index, (ids, labels, _) in enumerate(sequences):
        frame = pd.DataFrame(
            {
                "position": np.arange(len(ids)),
                "id": ids,
                "text": _token_texts(ids.tolist(), tokenizer),
                "labelled": labels != IGNORED,
                # Tokens after the last prediction are never run through the model, so their share is 0.
                "share": np.pad(shares[index], (0, len(ids)))[: len(ids)],
            }
        )
        if len(sequences) == 2:
            frame.insert(0, "side", ("chosen", "rejected")[index])
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def _token_texts(ids: list[int], tokenizer: Any) -> list[str]:
    """Return the text of each token. A character that spans several tokens is given to the last of them."""
    if tokenizer is None:
        return [f" {token}" for token in ids]

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    # A token decoded alone may lose its leading space, so each is decoded together with the one before it.
    texts, context, done = [], 0, 0
    for stop in range(1, len(ids) + 1):
        text = decode(context, stop)
        if text.endswith("\ufffd") and stop < len(ids) and stop - done < _MAX_PARTIAL_TOKENS:
            texts.append("")
        else:
            texts.append(text[len(decode(context, done)) :])
            context, done = done, stop
    return texts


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
