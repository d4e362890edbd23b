"""One score split over a training row's tokens, and over the model's layers and kinds of module."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gradattr.attribution.explain.display import as_html, as_text
from gradattr.attribution.explain.shares import Split
from gradattr.data import IGNORED, Examples

_IN_BLOCK = re.compile(r"(.*?\.\d+)\.(.+)")
_WITHIN_MODULE = re.compile(r"(\.lora_\w+)?(\.(weight|bias))?$")
# Text that still ends within a character after this many tokens is taken to be invalid.
_MOST_HELD_BACK = 16


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The `share` columns of `layers` and of `modules` each sum to `score`.

    That of `tokens` sums with `unplaced` to `token_score`, which is `score` unless the store's transform is adam, less
    or sign: then it is the plain gradient's score. A token's share comes from the weights' use at the position where
    that token is read and the next one predicted. `predicted` is like `tokens`, but splits `token_score` by the token
    whose prediction is trained, so only labelled tokens have a share. `by` says which is shown.
    """

    row: int
    metric: str
    score: float
    token_score: float
    unplaced: float  # the share of parameters whose gradient cannot be split by position
    tokens: pd.DataFrame
    layers: pd.DataFrame
    modules: pd.DataFrame
    _transform: str
    _target: str
    predicted: pd.DataFrame
    by: str = "predicted"

    def __repr__(self) -> str:
        return as_text(self, self._transform, self._target)

    def _repr_html_(self) -> str:
        return as_html(self, self._transform, self._target)


class Explanations(list[Explanation]):
    def __repr__(self) -> str:
        return "\n\n\n".join(map(repr, self))

    def _repr_html_(self) -> str:
        return "<hr>".join(why._repr_html_() for why in self)


def explanation_of(
    row: int, metric: str, transform: str, target: str, split: Split, example: Examples, tokenizer: Any, by: str
) -> Explanation:
    sequences, frames = example.sequences(0), []
    sides = ["chosen", "rejected"] if len(sequences) == 2 else [None]
    for side, (ids, labels, _), *computed in zip(sides, sequences, split.by_position, split.by_prediction, strict=True):
        # What follows the last prediction is never run, and has no share.
        read, predicted = (np.pad(own, (0, len(ids)))[: len(ids)] for own in computed)
        columns = {"position": np.arange(len(ids)), "id": ids, "text": token_texts(ids.tolist(), tokenizer)}
        columns |= {"labelled": labels != IGNORED, "share": read, "predicted": predicted}
        frames.append(pd.DataFrame({"side": side} | columns if side else columns))
    tokens = pd.concat(frames, ignore_index=True)
    shares = tokens.pop("predicted")
    layers, modules = _summed(split, "layer", _layer_of), _summed(split, "module", _module_of)
    return Explanation(
        row,
        metric,
        split.score,
        split.token_score,
        split.unplaced,
        tokens,
        layers,
        modules,
        transform,
        target,
        tokens.assign(share=shares),
        by,
    )


def token_texts(ids: list[int], tokenizer: Any) -> list[str]:
    """A character that is spread over several tokens goes to the last of them."""
    if tokenizer is None:
        return [f" {token}" for token in ids]

    def decoded(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    # A token decoded alone may lose its leading space, so each is decoded behind the one before.
    texts, context, done = [], 0, 0
    for stop in range(1, len(ids) + 1):
        text = decoded(context, stop)
        if text.endswith("\ufffd") and stop < len(ids) and stop - done < _MOST_HELD_BACK:
            texts.append("")
        else:
            texts.append(text[len(decoded(context, done)) :])
            context, done = done, stop
    return texts


def _summed(split: Split, title: str, key: Callable[[str], str]) -> pd.DataFrame:
    totals: dict[str, float] = defaultdict(float)
    for name, share in split.by_parameter.items():
        totals[key(name)] += share
    return pd.DataFrame({"share": list(totals.values())}, pd.Index(list(totals), name=title))


def _layer_of(name: str) -> str:
    block = _IN_BLOCK.fullmatch(name)
    return block[1] if block else _WITHIN_MODULE.sub("", name)


def _module_of(name: str) -> str:
    block = _IN_BLOCK.fullmatch(name)
    return _WITHIN_MODULE.sub("", block[2] if block else name)
