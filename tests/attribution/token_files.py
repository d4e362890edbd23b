"""Writes token score files whose scores a test chooses, without running a model."""

from contextlib import closing

import numpy as np

from gradattr.attribution.exact.tokenized_rows import row_set_of_examples
from gradattr.attribution.score_source import ScoreBlock, ScoreSource, ScoringMethod
from gradattr.attribution.token_scores import TokenScoreBuffer, save_token_scores
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data import open_rows
from gradattr.data.flags import EMPTY
from gradattr.data.tokens.tokenization import tokenize


def tokenized(data, tokenizer, **options):
    rows = open_rows(data, RowOptions(**options))
    return closing(tokenize(rows, tokenizer, TokenOptions(), vocabulary=len(tokenizer), context=512))


def write_scores(path, examples, values, tokenizer, **options):
    buffer = TokenScoreBuffer(examples)
    buffer.add(np.arange(len(values)), np.asarray(values, np.float32))
    usable = examples.flags & int(EMPTY) == 0
    block = ScoreBlock(0, buffer.row_sums()[:, None], usable, np.empty((len(usable), 0), np.float32))
    source = ScoreSource(
        method=ScoringMethod(metric="dot", aggregate="mean", weights=(1.0,), dim=0),
        train=row_set_of_examples(examples),
        targets=(row_set_of_examples(examples),),
        usable_targets=usable,
        blocks=lambda: iter([block]),
        errors=None,
        exact=True,
    )
    save_token_scores(path, source, examples, buffer.values, tokenizer, **options)
    return path
