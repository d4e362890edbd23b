"""BM25, the baseline that matches words and needs no model."""

import dataclasses
import json
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import regex
from scipy import sparse

from gradattr.attribution.groups import aggregate_groups, aggregated, group_names, set_weights
from gradattr.attribution.source import Method, ScoreBlock, ScoreSource
from gradattr.config.score import ScoreOptions
from gradattr.data import BadRow, Rows, open_rows, own_text
from gradattr.data.content import preview
from gradattr.data.trained_text import row_contents
from gradattr.errors import GradattrError
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet, data_name
from gradattr.utils.console import format_count, note

K1, B = 1.2, 0.75  # as in Lucene
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = regex.compile(r"[\u3040-\u9fff&&\p{L}]|[\p{L}\p{M}\p{N}--\u3040-\u9fff]+", regex.V1)


def bm25_weights(counts: sparse.csr_array, lengths: np.ndarray) -> sparse.csr_array:
    """From [rows, terms] counts to what each term of a query adds to each row's score."""
    holding = np.bincount(counts.indices, minlength=counts.shape[1])
    rarity = np.log1p((len(lengths) - holding + 0.5) / (holding + 0.5))
    damping = np.repeat(K1 * (1 - B + B * lengths / (lengths.mean() or 1)), np.diff(counts.indptr))
    weights = rarity[counts.indices] * counts.data * (K1 + 1) / (counts.data + damping)
    return sparse.csr_array((weights, counts.indices, counts.indptr), counts.shape)


def match_words(train: Any, targets: Sequence[Any], options: ScoreOptions) -> ScoreSource:
    files = options.recomputing.files
    weights = set_weights(options.weights, len(targets)) if options.aggregate else ()
    train_rows = open_rows(train, files.rows)
    terms: dict[str, int] = {}
    asked = [
        _WordCounts(
            open_rows(own, files.target_rows, prefix="target_"), lambda word: terms.setdefault(word, len(terms))
        )
        for own in targets
    ]
    pool = _WordCounts(train_rows, terms.get)
    for own in (pool, *asked):
        if not own.lengths.any():
            raise GradattrError(f"No row of {own.side.name} has a word, so there is nothing to match.")
    rows = bm25_weights(pool.matrix(len(terms)), pool.lengths)
    queries = sparse.vstack([own.matrix(len(terms)) for own in asked]).T.tocsr()
    groups = [
        aggregate_groups(options.aggregate, own.side, own.lengths > 0, options.group_by, place)
        for own, place in zip(asked, targets, strict=True)
        if options.aggregate
    ]

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(rows.shape[0], 4 * queries.shape[1]):
            scores, by_set, best = aggregated((rows[start:stop] @ queries).toarray(), groups, weights)
            usable = pool.lengths[start:stop] > 0
            yield ScoreBlock(start, scores.astype(np.float32), usable, by_set.astype(np.float32), best)

    method = Method(
        metric="bm25",
        aggregate=options.aggregate,
        weights=weights,
        dim=0,
        group_by=options.group_by,
        groups=group_names(options.group_by, groups),
    )
    return ScoreSource(
        method=method,
        train=pool.side,
        targets=tuple(own.side for own in asked),
        usable_targets=np.concatenate([own.lengths > 0 for own in asked]),
        blocks=blocks,
        errors=None,
    )


class _WordCounts:
    """Only the words to which `number_of` gives a number are kept, but all count towards a row's length."""

    def __init__(self, rows: Rows, number_of: Callable[[str], int | None]) -> None:
        self._terms, self._counts, self._starts = array("i"), array("f"), array("q", [0])
        lengths, previews = [], []
        for text, shown in _texts(rows):
            words = Counter(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
            for word, count in words.items():
                if (term := number_of(word)) is not None:
                    self._terms.append(term)
                    self._counts.append(count)
            self._starts.append(len(self._terms))
            lengths.append(words.total())
            previews.append(shown)
        self.lengths = np.array(lengths)
        record = {
            "sources": rows.sources,
            "rows": len(lengths),
            "original_rows": len(lengths),
            "shapes": [{"shape": shape.kind, "columns": shape.used} for shape in rows.shapes],
            "row_options": json.loads(json.dumps(dataclasses.asdict(rows.options))),
            "fingerprint": rows.fingerprint(),
        }
        self.side = RowSet(data_name(record), len(lengths), record, previews=previews)
        if empty := int(np.count_nonzero(self.lengths == 0)):
            note(f"{self.side.name} has {format_count(empty, 'row')} with no words, which cannot be matched.")

    def matrix(self, terms: int) -> sparse.csr_array:
        parts = np.array(self._counts, np.float64), np.array(self._terms), np.array(self._starts)
        return sparse.csr_array(parts, (len(self.lengths), terms))


def _texts(rows: Rows) -> Iterator[tuple[str, str]]:
    """Each row's text to match, and its preview for rankings."""
    for row in rows:
        try:
            row.content()
            columns = rows.shape(row).used
        except BadRow as fault:
            if not rows.options.keep_bad_rows:
                remedy = f" To keep such rows as empty ones, give {rows.flag('keep_bad_rows')}."
                raise rows.refusal(row, fault, remedy) from None
            yield "", ""
        else:
            contents = row_contents(rows, row)
            yield own_text(rows, row, columns), preview(contents) if contents else ""
