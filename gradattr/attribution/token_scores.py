"""Collects a score for each labelled token, writes the scores to Parquet, and reads them again.

Tokens are numbered by row, then by side (a pair's chosen reply comes first), then by position. Token number n is line n
of the file, and index n of every array here. docs/formats.md describes the file.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gradattr.attribution.score_source import ScoreSource
from gradattr.data import IGNORED, Examples
from gradattr.data.shapes.content import Tokens
from gradattr.errors import GradattrError
from gradattr.store.paths import as_path
from gradattr.store.shard import FACT_TYPES
from gradattr.utils.console import format_count, note
from gradattr.utils.outputs import CHECKSUM, output_file

if TYPE_CHECKING:
    import pyarrow

VERSION = 1
# Writing and reading hold about this many tokens in memory, labelled or not.
TOKENS_PER_GROUP = 250_000
_METADATA_KEY = b"gradattr"
_ROW_DATA = "row_data"
# If this many tokens in a row do not end at the end of a character, the text is taken to be invalid.
_MAX_PARTIAL_TOKENS = 16


class TokenScores(NamedTuple):
    """The columns of a token score file, as arrays with one entry for each labelled token."""

    row: np.ndarray
    position: np.ndarray  # the token's index in its sequence's input_ids
    text: np.ndarray  # an array of str objects
    score: np.ndarray
    side: np.ndarray  # 1 in the rejected reply of a preference pair, and otherwise 0
    label: np.ndarray  # the id of the token


class TokenScoreBuffer:
    """One float32 for each labelled token of `examples`, starting at 0, in a memory-mapped temporary file."""

    def __init__(self, examples: Examples) -> None:
        self.first = first_token_numbers(examples.labelled)
        count = int(self.first[-1])
        with tempfile.TemporaryFile(prefix="gradattr-") as file:  # the mapping outlives the file object
            self.values: np.ndarray = np.memmap(file, np.float32, "w+", shape=max(count, 1))[:count]

    def add_rows(self, rows: np.ndarray, scores_N: np.ndarray) -> None:
        """Add the scores of all labelled tokens of these rows, which are in the order of a `Batch`."""
        self.add(np.concatenate([np.arange(self.first[row], self.first[row + 1]) for row in rows]), scores_N)

    def add(self, numbers: np.ndarray, scores: np.ndarray) -> None:
        """Add scores to the tokens with these numbers. A number may repeat, and -1 is skipped."""
        np.add.at(self.values, numbers[numbers >= 0], scores[numbers >= 0])

    def row_sums(self) -> np.ndarray:
        """Return each row's score, which is the sum of its tokens' scores."""
        bounds = zip(self.first[:-1], self.first[1:], strict=True)
        values = np.asarray(self.values)
        return np.array([values[start:stop].sum(dtype=np.float64) for start, stop in bounds], np.float32)


def first_token_numbers(labelled: np.ndarray) -> np.ndarray:
    """From each row's count of labelled tokens, return `first`: row r has the numbers `first[r]:first[r + 1]`."""
    return np.append(0, np.cumsum(labelled, dtype=np.int64))


class TokenTexts:
    """Decodes a sequence into one text for each token, so that the texts joined are the text of the sequence.

    A character that spans several tokens belongs to the last of them. Without a tokenizer, the ids are shown.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decode = lru_cache(maxsize=2**18)(self._decode_uncached)
        # A token decoded alone may lose its leading space, so it is decoded after another one.
        self._prefix = [] if tokenizer is None else tokenizer("a", add_special_tokens=False)["input_ids"]

    def __call__(self, ids: np.ndarray) -> list[str]:
        texts: list[str] = []
        pending: tuple[int, ...] = ()
        for token in ids.tolist():
            pending += (token,)
            text = self._decode(pending)
            if text.endswith("\ufffd") and len(pending) < _MAX_PARTIAL_TOKENS and len(texts) + 1 < len(ids):
                texts.append("")
            else:
                texts.append(text)
                pending = ()
        return texts

    def _decode_uncached(self, ids: tuple[int, ...]) -> str:
        if self._tokenizer is None:
            return f" {ids[0]}"
        prefix, whole = (
            self._tokenizer.decode([*self._prefix, *rest], clean_up_tokenization_spaces=False) for rest in ((), ids)
        )
        return whole[len(prefix) :]


def save_token_scores(
    out: Path, source: ScoreSource, examples: Examples, values: np.ndarray, tokenizer: Any, *, overwrite: bool = False
) -> None:
    """Write `values`, the scores of the labelled tokens of `examples`. `source` has the scores of the same rows."""
    import pyarrow
    import pyarrow.parquet

    first = first_token_numbers(examples.labelled)
    if not first[-1]:
        raise GradattrError(f"No token of {source.train.name} carries a loss. Check its columns and --loss-on.")
    assert len(values) == first[-1] and source.shape == (len(examples),)
    usable = np.concatenate([block.usable for block in source.blocks()])
    description = source.to_json() | {"version": VERSION, "target_usable": source.usable_targets.tolist()}
    description["target_origin"] = [row_set.origins().tolist() for row_set in source.targets]
    schema, texts = _schema().with_metadata({_METADATA_KEY: json.dumps(description)}), TokenTexts(tokenizer)

    with output_file(out, overwrite=overwrite, checksum=True) as file:
        sink = pyarrow.PythonFile(file, mode="w")
        with pyarrow.parquet.ParquetWriter(sink, schema, compression="zstd") as writer:
            # Parquet readers find everything by its offset, so they skip these bytes.
            sink.write(CHECKSUM.encode())
            for rows in _row_groups(examples):
                lines = first[rows] - first[rows[0]]
                scores = np.asarray(values[first[rows[0]] : first[rows[-1] + 1]], np.float32)
                columns = _token_columns(examples, rows, texts) | {"score": scores}
                columns[_ROW_DATA] = _row_data(source, examples, rows, usable, lines, len(scores))
                writer.write_table(pyarrow.table(columns, schema=schema))
    note(f"Wrote the scores of {format_count(len(values), 'token')} to {out}.")


def _schema() -> "pyarrow.Schema":
    import pyarrow as pa

    row_fields = {"row": pa.int64(), "input_ids": pa.list_(pa.list_(pa.int32())), "usable": pa.bool_()}
    row_fields |= {name: pa.from_numpy_dtype(np.dtype(dtype)) for name, dtype in FACT_TYPES.items()}
    row_fields |= {"hash": pa.int64(), "preview": pa.string()}
    columns = {"row": pa.int64(), "position": pa.int32(), "text": pa.string(), "score": pa.float32()}
    return pa.schema(columns | {"side": pa.int8(), "label": pa.int32(), _ROW_DATA: pa.list_(pa.struct(row_fields))})


def _row_groups(examples: Examples) -> Iterator[np.ndarray]:
    """Split the rows into consecutive groups, each of which has a labelled token to hold the rows' data."""
    labelled_rows = np.flatnonzero(examples.labelled)
    group_numbers = np.cumsum(examples.tokens, dtype=np.int64)[labelled_rows] // TOKENS_PER_GROUP
    yield from np.split(np.arange(len(examples)), labelled_rows[1:][np.diff(group_numbers) > 0])


def _token_columns(examples: Examples, rows: np.ndarray, texts: TokenTexts) -> dict[str, Any]:
    parts: dict[str, list[Any]] = {name: [] for name in ("row", "position", "side", "label")}
    all_texts = []
    for row in rows.tolist():
        for side, sequence in enumerate(examples.sequences(row)):
            positions = np.flatnonzero(sequence.labels != IGNORED)
            parts["row"].append(np.full(len(positions), row))
            parts["position"].append(positions)
            parts["side"].append(np.full(len(positions), side))
            parts["label"].append(sequence.labels[positions])
            all_texts.append(texts(sequence.labels[positions]))
    return {name: np.concatenate(arrays) for name, arrays in parts.items()} | {"text": list(chain(*all_texts))}


def _row_data(
    source: ScoreSource, examples: Examples, rows: np.ndarray, usable: np.ndarray, lines: np.ndarray, line_count: int
) -> "pyarrow.Array":
    """Return the column that describes each row on its first line. A row without a line uses a neighbour's."""
    import pyarrow

    assert source.train.facts
    fields = vars(source.train.facts(rows)) | {
        "row": rows,
        "input_ids": [[sequence.ids for sequence in examples.sequences(row)] for row in rows.tolist()],
        "usable": usable[rows],
        "labelled": examples.labelled[rows],
        "hash": examples.hashes[rows].view(np.int64),  # pandas cannot save a nested uint64 again
    }
    row_type = _schema().field(_ROW_DATA).type.value_type
    described = pyarrow.StructArray.from_arrays(
        [pyarrow.array(fields[field.name], field.type) for field in row_type], fields=list(row_type)
    )
    offsets = np.minimum(lines, line_count - 1).searchsorted(np.arange(line_count + 1))
    return pyarrow.ListArray.from_arrays(offsets, described, mask=pyarrow.array(np.diff(offsets) == 0))


def is_token_file(value: Any) -> bool:
    """Return whether a user's argument is the path of a Parquet file with the columns of token scores."""
    if not isinstance(value, (str, os.PathLike)) or not str(value).lower().endswith(".parquet"):
        return False
    import pyarrow.parquet

    path = as_path(value)
    if not path.is_file():
        return False
    with _reading(path):
        return {"row", "position", "score"} <= set(pyarrow.parquet.read_schema(path).names)


def read_description(path: Path) -> dict[str, Any] | None:
    """Return how a file's token scores were made, or None if another program has rewritten it and lost that."""
    import pyarrow.parquet

    with _reading(path):
        return json.loads((pyarrow.parquet.read_schema(path).metadata or {}).get(_METADATA_KEY, "null"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise GradattrError(
            f"{path} cannot be read as token scores ({error}). Write it again with `gradattr score --token-scores`."
        ) from error


def _as_arrays(table: "pyarrow.Table") -> TokenScores:
    texts = table["text"].combine_chunks().dictionary_encode()  # so that equal texts share one object
    text = texts.dictionary.to_numpy(zero_copy_only=False)[texts.indices.to_numpy()]
    return TokenScores(*(text if name == "text" else table[name].to_numpy() for name in TokenScores._fields))


class TokenScoreFile:
    """An open token score file. Opening reads it once, to check it and to add up each row's score.

    Attributes:
        description: The result of `read_description`.
        facts: The columns of `RowFacts`, and `usable` and `hash`, with one entry for each row.
        first: Row r has the token numbers `first[r]:first[r + 1]`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import pyarrow
        import pyarrow.parquet

        self.path = as_path(path)
        with _reading(self.path):
            schema = pyarrow.parquet.read_schema(self.path)
            self.description = read_description(self.path)
            if self.description and self.description["version"] > VERSION:
                raise GradattrError(f"{self.path} was written by a newer gradattr. Upgrade gradattr to read it.")
            if missing := [name for name in _schema().names if name not in schema.names]:
                raise ValueError(f"it lacks the columns {', '.join(missing)}")
            tables, self.has_pairs = [], False
            for rows in self._row_tables():
                self.has_pairs |= len(rows["input_ids"].combine_chunks().flatten()) > len(rows)
                tables.append(rows.drop_columns("input_ids"))
            table = pyarrow.concat_tables(tables)
            self.facts = {name: table[name].to_numpy() for name in table.column_names}
            self.first = first_token_numbers(self.facts["labelled"])
            self.row_scores = self._check_and_sum_rows()

    def __len__(self) -> int:
        return int(self.first[-1])

    def read(self, rows: Sequence[int] | np.ndarray | None = None) -> TokenScores:
        """Return all tokens, or those of these rows, in the order of the file."""
        import pyarrow.dataset

        wanted = None if rows is None else pyarrow.dataset.field("row").isin(np.asarray(rows, np.int64))
        with _reading(self.path):
            return _as_arrays(pyarrow.dataset.dataset(self.path).to_table(list(TokenScores._fields), filter=wanted))

    def take(self, numbers: np.ndarray) -> TokenScores:
        """Return the tokens with these numbers, in that order."""
        import pyarrow.dataset

        with _reading(self.path):
            return _as_arrays(pyarrow.dataset.dataset(self.path).take(numbers, columns=list(TokenScores._fields)))

    def column(self, name: str) -> Iterator[np.ndarray]:
        """Yield one column in consecutive blocks."""
        return (batch[name].to_numpy(zero_copy_only=False) for batch in self._batches([name]))

    def rows(self) -> Iterator[list[Tokens]]:
        """Yield the ids and labels of every row in order: one sequence, or the two sequences of a pair."""
        blocks = (
            np.stack([column.to_numpy() for column in batch.columns])
            for batch in self._batches(["side", "position", "label"])
        )
        unused = np.empty((3, 0), np.int64)
        for table in self._row_tables():
            for input_ids, count in zip(table["input_ids"].to_pylist(), table["labelled"].to_pylist(), strict=True):
                while unused.shape[1] < count:
                    unused = np.hstack([unused, next(blocks)])
                (sides, positions, labels), unused = unused[:, :count], unused[:, count:]
                sequences = [Tokens(np.array(ids, np.int64), np.full(len(ids), IGNORED)) for ids in input_ids]
                with _reading(self.path):
                    for side, sequence in enumerate(sequences):
                        sequence.labels[positions[sides == side]] = labels[sides == side]
                yield sequences

    def _batches(self, columns: Sequence[str]) -> Iterator["pyarrow.RecordBatch"]:
        import pyarrow.parquet

        with _reading(self.path), pyarrow.parquet.ParquetFile(self.path, pre_buffer=False) as file:
            yield from file.iter_batches(TOKENS_PER_GROUP, columns=list(columns))

    def _row_tables(self) -> Iterator["pyarrow.Table"]:
        import pyarrow

        for batch in self._batches([_ROW_DATA]):
            yield pyarrow.Table.from_struct_array(batch[_ROW_DATA].flatten())

    def _check_and_sum_rows(self) -> np.ndarray:
        rows, done = self.facts["row"], 0
        sums = np.zeros(len(rows))
        is_whole = np.array_equal(rows, np.arange(self.description["train"]["rows"] if self.description else len(rows)))
        for batch in self._batches(["row", "score"]):
            numbers, done = np.arange(done, done + len(batch)), done + len(batch)
            token_rows, scores = batch["row"].to_numpy(), batch["score"].to_numpy(zero_copy_only=False)
            is_whole = is_whole and np.array_equal(token_rows, self.first.searchsorted(numbers, "right") - 1)
            if is_whole:
                np.add.at(sums, token_rows, scores)
        if not is_whole or done != len(self):
            raise ValueError("lines were removed, added or reordered")
        if not np.isfinite(sums).all():
            raise ValueError(f"a score in row {np.argmin(np.isfinite(sums))} is NaN or infinite")
        return sums.astype(np.float32)
