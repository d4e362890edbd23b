"""`gradattr score --metric bm25`: a baseline that matches the words of data files and needs no model."""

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

from gradattr.attribution.aggregation import aggregate_scores, group_targets, scoring_method
from gradattr.attribution.score_source import ScoreBlock, ScoreSource
from gradattr.config.score import ScoreOptions
from gradattr.data import BadRow, Rows, open_rows, search_text_of
from gradattr.data.shapes.content import preview
from gradattr.data.trained_text import row_contents
from gradattr.errors import GradattrError
from gradattr.store.shard import spans
from gradattr.store.source_rows import RowSet, data_name
from gradattr.utils.console import format_count, note

K1, B = 1.2, 0.75  # as in Lucene
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = regex.compile(r"[\u3040-\u9fff&&\p{L}]|[\p{L}\p{M}\p{N}--\u3040-\u9fff]+", regex.V1)


def bm25_weights(counts: sparse.csr_array, lengths: np.ndarray) -> sparse.csr_array:
    """Turn [rows, terms] counts into what each term adds to each row's score when it occurs in a query."""
    document_frequency = np.bincount(counts.indices, minlength=counts.shape[1])
    idf = np.log1p((len(lengths) - document_frequency + 0.5) / (document_frequency + 0.5))
    length_penalty = np.repeat(K1 * (1 - B + B * lengths / (lengths.mean() or 1)), np.diff(counts.indptr))
    weights = idf[counts.indices] * counts.data * (K1 + 1) / (counts.data + length_penalty)
    return sparse.csr_array((weights, counts.indices, counts.indptr), counts.shape)


def score_with_bm25(train: Any, targets: Sequence[Any], options: ScoreOptions) -> ScoreSource:
    """Return the BM25 score of every training row, with each target as a query. All inputs are data, not stores."""
    files = options.recomputing.files
    train_rows = open_rows(train, files.rows)

    # Only words that occur in a target can add to a score, so only those enter the vocabulary.
    vocabulary: dict[str, int] = {}

    def add_word(word: str) -> int:
        return vocabulary.setdefault(word, len(vocabulary))

    query_sets = [_WordCounts(open_rows(target, files.target_rows, prefix="target_"), add_word) for target in targets]
    documents = _WordCounts(train_rows, vocabulary.get)
    for counts in (documents, *query_sets):
        if not counts.lengths.any():
            raise GradattrError(f"No row of {counts.row_set.name} has a word, so there is nothing to match.")
    weights = bm25_weights(documents.matrix(len(vocabulary)), documents.lengths)
    queries = sparse.vstack([counts.matrix(len(vocabulary)) for counts in query_sets]).T.tocsr()

    target_sets = tuple(counts.row_set for counts in query_sets)
    usable_targets = [counts.lengths > 0 for counts in query_sets]
    groups = group_targets(options, target_sets, usable_targets, targets)
    method = scoring_method(options, groups)

    def blocks() -> Iterator[ScoreBlock]:
        for start, stop in spans(weights.shape[0], 4 * queries.shape[1]):
            by_target = (weights[start:stop] @ queries).toarray()
            scores, by_set, best_groups = aggregate_scores(by_target, groups, method.weights)
            usable = documents.lengths[start:stop] > 0
            yield ScoreBlock(start, scores.astype(np.float32), usable, by_set.astype(np.float32), best_groups)

    return ScoreSource(
        method=method,
        train=documents.row_set,
        targets=target_sets,
        usable_targets=np.concatenate(usable_targets),
        blocks=blocks,
        errors=None,
    )


class _WordCounts:
    """How often each word occurs in each row of some data.

    Words for which `term_id` returns None are not stored, but they still count towards a row's length.
    """

    def __init__(self, rows: Rows, term_id: Callable[[str], int | None]) -> None:
        self._terms, self._counts, self._starts = array("i"), array("f"), array("q", [0])
        lengths, previews = [], []
        for text, row_preview in _texts(rows):
            words = Counter(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
            for word, count in words.items():
                if (term := term_id(word)) is not None:
                    self._terms.append(term)
                    self._counts.append(count)
            self._starts.append(len(self._terms))
            lengths.append(words.total())
            previews.append(row_preview)
        self.lengths = np.array(lengths)
        record = {
            "sources": rows.sources,
            "rows": len(lengths),
            "original_rows": len(lengths),
            "shapes": [{"shape": shape.kind, "columns": shape.used} for shape in rows.shapes],
            "row_options": json.loads(json.dumps(dataclasses.asdict(rows.options))),
            "fingerprint": rows.fingerprint(),
        }
        self.row_set = RowSet(data_name(record), len(lengths), record, previews=previews)
        if empty := int(np.count_nonzero(self.lengths == 0)):
            note(f"{self.row_set.name} has {format_count(empty, 'row')} with no words, which cannot be matched.")

    def matrix(self, vocabulary_size: int) -> sparse.csr_array:
        """Return the counts as a sparse [rows, terms] matrix."""
        parts = np.array(self._counts, np.float64), np.array(self._terms), np.array(self._starts)
        return sparse.csr_array(parts, (len(self.lengths), vocabulary_size))


def _texts(rows: Rows) -> Iterator[tuple[str, str]]:
    """Yield each row's text to match, and the preview of it that rankings show."""
    for row in rows:
        try:
            row.content()
            columns = rows.shape(row).used
        except BadRow as bad_row:
            if not rows.options.keep_bad_rows:
                remedy = f" To keep such rows as empty ones, give {rows.flag('keep_bad_rows')}."
                raise rows.refusal(row, bad_row, remedy) from None
            yield "", ""
        else:
            contents = row_contents(rows, row)
            yield search_text_of(rows, row, columns), preview(contents) if contents else ""
