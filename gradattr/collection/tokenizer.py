"""Tokenizing rows for a model, without loading its weights, unless a finished store proves what would come of it."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gradattr.collection.loaded_model import require_usable
from gradattr.config.data import TokenOptions
from gradattr.config.model import ModelOptions
from gradattr.data import Examples, Row, Rows, RowsDigest, settings_digest, tokenize, tokenizer_digest
from gradattr.data.fingerprints import vocabulary_record
from gradattr.errors import GradattrError
from gradattr.models import load_config, load_tokenizer
from gradattr.models.adapters import saved_vocabulary
from gradattr.models.names import input_embedding, text_config
from gradattr.models.ranks import Ranks
from gradattr.store import Header, finished_hashes, open_store, shard_rows_of


class ModelTokenizer:
    def __init__(self, loading: ModelOptions) -> None:
        self.vocabulary, self.context = token_limits(loading)
        self.tokenizer = load_tokenizer(loading)

    def __call__(self, rows: Rows, options: TokenOptions) -> Examples:
        return tokenize(rows, self.tokenizer, options, vocabulary=self.vocabulary, context=self.context)

    def unless_stored(
        self, rows: Rows, options: TokenOptions, out: str | None, ranks: Ranks, cleanup: ExitStack
    ) -> tuple[Examples, dict[str, str] | None]:
        """Skips the work if the store at `out` is finished and was made from the same inputs, on every rank.

        Also gives the digests that let a later run skip it, for the header.
        """

        def make(chosen: Rows = rows) -> Examples:
            return cleanup.enter_context(self(chosen, options))

        def settings_now() -> str | None:
            if self._digest is None:
                return None
            return settings_digest(self._digest, rows.options, options, self.vocabulary, self.context)

        stored = ranks.run_on_first(lambda: _finished(out) if out else None)
        with ranks.all_or_none():
            settings = settings_now()
            inputs = (stored and stored[0].data.get("inputs")) or {}
            same = bool(inputs) and inputs.get("settings") == settings and inputs.get("rows") == _digest_of(rows)
        if all(ranks.all_gather(same)) and stored:
            return StoredExamples(*stored, rows, make), inputs
        with ranks.all_or_none():
            examples = make()
            # A template file may have been edited meanwhile.
            if settings and examples.rows_digest and settings == settings_now():
                return examples, {"settings": settings, "rows": examples.rows_digest}
        return examples, None

    @cached_property
    def vocabulary_record(self) -> dict[str, Any]:
        return vocabulary_record(self.tokenizer)

    @cached_property
    def _digest(self) -> str | None:
        return tokenizer_digest(self.tokenizer)


def token_limits(loading: ModelOptions) -> tuple[int, int | None]:
    """The embedding's size and the context length, without loading weights where the config settles them."""
    if not isinstance(loading.model, str):
        require_usable(loading)
        config = text_config(loading.model)
        vocabulary = input_embedding(loading.model).num_embeddings
    else:
        config = load_config(loading).get_text_config()
        vocabulary = saved_vocabulary(loading.adapter) or config.vocab_size
    return vocabulary, getattr(config, "max_position_embeddings", None)


class StoredExamples(Examples):
    """What a store holds of its rows, which with a few of them tokenized is all that checking it takes.

    Whatever else is asked of it, as when a shard turns out to be damaged, tokenizes the rows after all.
    """

    def __init__(
        self, header: Header, columns: dict[str, np.ndarray], rows: Rows, make: Callable[[Rows], Examples]
    ) -> None:
        self.hashes, self.tokens, self.origin = columns["hash"], columns["tokens"], columns["origin"]
        self._rows, self._make = rows, make
        self._made: Examples | None = None
        tokenizer = header.tokenizer and header.tokenizer["fingerprint"]
        self._record = header.data | {"sources": rows.sources, "tokenizer": tokenizer}

    def __len__(self) -> int:
        return len(self.hashes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenized(), name)

    def take(self, rows: np.ndarray) -> Examples:
        found = None
        if self._made is None:
            with suppress(GradattrError):  # what holds for a whole file need not hold for a few of its rows
                found = tokenize_some(self._rows, self.origin[rows], self.hashes[rows], self._make)
        return self.tokenized().take(rows) if found is None else found

    def tokenized(self) -> Examples:
        if self._made is None:
            made = self._make(self._rows)
            if not np.array_equal(made.hashes, self.hashes):
                raise GradattrError("The data changed during the run. Wait until it is written, and run this again.")
            self._made = made
        return self._made


class SomeRows(Rows):
    def __init__(self, rows: Rows, origins: np.ndarray) -> None:
        vars(self).update(vars(rows))
        self._origins = set(origins.tolist())

    def __iter__(self) -> Iterator[Row]:
        numbered = enumerate(islice(super().__iter__(), max(self._origins) + 1))
        return (row for origin, row in numbered if origin in self._origins)


def tokenize_some(
    rows: Rows, origins: np.ndarray, hashes: np.ndarray, tokenized: Callable[[Rows], Examples]
) -> Examples | None:
    """A store's rows with these `origins` in the data, or None unless they come out with these hashes."""
    # How the data is read and cut was said when it was collected.
    with redirect_stderr(io.StringIO()), tokenized(SomeRows(rows, origins)) as chunks:
        places = {own: at for at, own in enumerate(chunks.hashes.tolist())}
        found = [places[own] for own in hashes.tolist() if own in places]
        return chunks.take(np.array(found)) if len(found) == len(hashes) else None


def _finished(out: str) -> tuple[Header, dict[str, np.ndarray]] | None:
    if (found := finished_hashes(out)) is None:
        return None
    with suppress(GradattrError, OSError):  # another run may have begun to replace it
        if rows := shard_rows_of(open_store(out)):
            return found[0], {"hash": found[1], "tokens": rows.column("tokens"), "origin": rows.column("origin")}
    return None


def _digest_of(rows: Rows) -> str | None:
    digest = RowsDigest()
    try:
        for row in rows:
            digest.update(row)
    except GradattrError:  # tokenizing reports the first fault, which may be an earlier one
        return None
    return digest.result()
