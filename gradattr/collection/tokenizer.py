"""Tokenizes rows for a model without loading its weights.

When a finished store was made from the same rows and settings, tokenizing is skipped, which makes a rerun quick.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gradattr.collection.loaded_model import check_live_model
from gradattr.config.data import TokenOptions
from gradattr.config.model import ModelOptions
from gradattr.data import Examples, Row, Rows, RowsDigest, settings_digest, tokenize, tokenizer_digest
from gradattr.data.fingerprints import vocabulary_record
from gradattr.errors import GradattrError
from gradattr.models import load_config, load_tokenizer
from gradattr.models.adapters import saved_vocabulary
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.names import input_embedding, text_config
from gradattr.store.header import Header
from gradattr.store.reader import finished_hashes, open_store, shard_rows_of


class ModelTokenizer:
    """A model's tokenizer, vocabulary size and context length. Call it to tokenize rows."""

    def __init__(self, loading: ModelOptions) -> None:
        self.vocabulary, self.context = token_limits(loading)
        self.tokenizer = load_tokenizer(loading)

    def __call__(self, rows: Rows, options: TokenOptions) -> Examples:
        return tokenize(rows, self.tokenizer, options, vocabulary=self.vocabulary, context=self.context)

    def tokenize_unless_stored(
        self, rows: Rows, options: TokenOptions, out: str | None, ranks: Ranks, cleanup: ExitStack
    ) -> tuple[Examples, dict[str, str] | None]:
        """Tokenize the rows, unless the store at `out` is finished and has the same inputs.

        Also returns digests of the rows and settings. They go into the header, so that a later run can make this
        check.
        """

        def tokenize_rows(subset: Rows = rows) -> Examples:
            return cleanup.enter_context(self(subset, options))

        def current_digest() -> str | None:
            if self._digest is None:
                return None
            return settings_digest(self._digest, rows.options, options, self.vocabulary, self.context)

        stored = ranks.run_on_first(lambda: _read_finished_store(out) if out else None)
        with ranks.share_errors():
            settings = current_digest()
            inputs = (stored and stored[0].data.get("inputs")) or {}
            same = bool(inputs) and inputs.get("settings") == settings and inputs.get("rows") == _rows_digest(rows)
        if all(ranks.all_gather(same)) and stored:
            return StoredExamples(*stored, rows, tokenize_rows), inputs
        with ranks.share_errors():
            examples = tokenize_rows()
            # A template file may have been edited meanwhile.
            if settings and examples.rows_digest and settings == current_digest():
                return examples, {"settings": settings, "rows": examples.rows_digest}
        return examples, None

    @cached_property
    def vocabulary_record(self) -> dict[str, Any]:
        return vocabulary_record(self.tokenizer)

    @cached_property
    def _digest(self) -> str | None:
        return tokenizer_digest(self.tokenizer)


def token_limits(loading: ModelOptions) -> tuple[int, int | None]:
    """Return the model's vocabulary size and context length, without loading its weights."""
    if not isinstance(loading.model, str):
        check_live_model(loading)
        config = text_config(loading.model)
        vocabulary = input_embedding(loading.model).num_embeddings
    else:
        config = load_config(loading).get_text_config()
        vocabulary = saved_vocabulary(loading.adapter) or config.vocab_size
    return vocabulary, getattr(config, "max_position_embeddings", None)


class StoredExamples(Examples):
    """Stands in for tokenized rows, using the hashes and lengths in a finished store.

    That is enough to check the store. Asking for anything else, as when a shard is damaged, tokenizes the rows after
    all.
    """

    def __init__(
        self, header: Header, columns: dict[str, np.ndarray], rows: Rows, tokenize_rows: Callable[[Rows], Examples]
    ) -> None:
        self.hashes, self.tokens, self.origin = columns["hash"], columns["tokens"], columns["origin"]
        self._rows, self._tokenize = rows, tokenize_rows
        self._examples: Examples | None = None
        tokenizer = header.tokenizer and header.tokenizer["fingerprint"]
        self._record = header.data | {"sources": rows.sources, "tokenizer": tokenizer}

    def __len__(self) -> int:
        return len(self.hashes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenized(), name)

    def take(self, rows: np.ndarray) -> Examples:
        subset = None
        if self._examples is None:
            with suppress(GradattrError):  # a few rows can fail a check that the whole file passes
                subset = tokenize_subset(self._rows, self.origin[rows], self.hashes[rows], self._tokenize)
        return self.tokenized().take(rows) if subset is None else subset

    def tokenized(self) -> Examples:
        if self._examples is None:
            examples = self._tokenize(self._rows)
            if not np.array_equal(examples.hashes, self.hashes):
                raise GradattrError("The data changed during the run. Wait until it is written, and run this again.")
            self._examples = examples
        return self._examples


class RowSubset(Rows):
    """The rows at the positions `origins` of a data set."""

    def __init__(self, rows: Rows, origins: np.ndarray) -> None:
        vars(self).update(vars(rows))
        self._origins = set(origins.tolist())

    def __iter__(self) -> Iterator[Row]:
        numbered = enumerate(islice(super().__iter__(), max(self._origins) + 1))
        return (row for origin, row in numbered if origin in self._origins)


def tokenize_subset(
    rows: Rows, origins: np.ndarray, hashes: np.ndarray, tokenized: Callable[[Rows], Examples]
) -> Examples | None:
    """Tokenize only the rows at the positions `origins`. Return None if the results do not have these hashes."""
    # The notes on how the data is read were already shown when it was collected.
    with redirect_stderr(io.StringIO()), tokenized(RowSubset(rows, origins)) as examples:
        index_by_hash = {row_hash: index for index, row_hash in enumerate(examples.hashes.tolist())}
        indices = [index_by_hash[row_hash] for row_hash in hashes.tolist() if row_hash in index_by_hash]
        return examples.take(np.array(indices)) if len(indices) == len(hashes) else None


def _read_finished_store(out: str) -> tuple[Header, dict[str, np.ndarray]] | None:
    finished = finished_hashes(out)
    if finished is None:
        return None
    header, hashes = finished
    with suppress(GradattrError, OSError):  # another run may have begun to replace it
        if rows := shard_rows_of(open_store(out)):
            return header, {"hash": hashes, "tokens": rows.column("tokens"), "origin": rows.column("origin")}
    return None


def _rows_digest(rows: Rows) -> str | None:
    digest = RowsDigest()
    try:
        for row in rows:
            digest.update(row)
    except GradattrError:  # tokenizing reports the first fault, which may be an earlier one
        return None
    return digest.result()
