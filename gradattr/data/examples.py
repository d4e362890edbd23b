"""`Examples` holds tokenized rows: a few numbers per row in memory, and the tokens in a temporary file."""

import contextlib
import copy
import tempfile
import threading
from array import array
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradattr.data.flags import RowFlag
from gradattr.data.shapes.content import Tokens, format_preview
from gradattr.data.shapes.token_ids import IGNORED
from gradattr.errors import GradattrError
from gradattr.utils import console

_STORED = np.dtype("<i4")
# What stays in memory for each row, with its type code in `array`.
_COLUMNS = {
    "tokens": "i",
    "labelled": "i",  # tokens that carry a loss
    "lengths": "i",  # positions that the model must run: up to the one that predicts the last label
    "flags": "B",
    "hashes": "Q",  # of the ids, the labels and a weight other than 1
    "source": "i",
    "line": "q",
    "origin": "q",  # the number of the user's row, which its chunks share
    "weights": "d",
    "second": "i",  # tokens in a pair's rejected side, or -1
    "ends": "q",  # where the row's bytes end in the file
}


class Sequence(NamedTuple):
    """One sequence's ids and unshifted labels. It adds `weight` times its summed cross-entropy to the row's loss."""

    ids: np.ndarray
    labels: np.ndarray
    weight: float


class SerializedRow(NamedTuple):
    """A row as the temporary file holds it, and the numbers that stay in memory."""

    content: bytes
    tokens: int
    labelled: int
    lengths: int
    flags: int
    hashes: int
    second: int


def serialize(sides: list[Tokens], flags: int, preview: str) -> SerializedRow:
    """Pack a row's tokens and preview for a TokenFile. `sides` has one item, or two for a preference pair."""
    numbers = b"".join([part.astype(_STORED).tobytes() for side in sides for part in (side.ids, side.labels)])
    label_positions = [(side.labels != IGNORED).nonzero()[0] for side in sides]
    second = len(sides[1].ids) if len(sides) == 2 else -1
    return SerializedRow(
        content=numbers + preview.encode(errors="backslashreplace"),
        tokens=sum(len(side.ids) for side in sides),
        labelled=sum(map(len, label_positions)),
        lengths=max((int(side_positions[-1]) for side_positions in label_positions if len(side_positions)), default=0),
        flags=int(flags),
        # The weights follow from the labels and from whether the row is a pair, which the seed carries.
        hashes=xxhash.xxh3_64_intdigest(numbers, seed=second + 1),
        second=second,
    )


class TokenFile:
    """The temporary file of tokens. Rows are appended one at a time, and Examples reads them back."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="gradattr-")  # noqa: SIM115 (Examples closes it)
        self.columns: dict[str, array[Any]] = {name: array(code) for name, code in _COLUMNS.items()}
        self._size = 0
        self._lock = threading.Lock()

    def append(self, row: SerializedRow, *, source: int, line: int, origin: int, weight: float) -> None:
        try:
            self._size += self._file.write(row.content)
        except OSError as error:
            raise _write_error(error) from None
        values = row._asdict() | {
            "source": source,
            "line": line,
            "origin": origin,
            "ends": self._size,
            "weights": weight,
        }
        if weight != 1:
            values["hashes"] = xxhash.xxh3_64_intdigest(weight.hex().encode(), seed=row.hashes)
        for name, column in self.columns.items():
            column.append(values[name])

    def __len__(self) -> int:
        return len(self.columns["ends"])

    def read(self, start: int, end: int) -> bytes:
        """Read a range of bytes. Any thread may call this once all rows have been appended."""
        with self._lock:
            try:
                self._file.seek(start)
            except OSError as error:  # it first writes what is buffered
                raise _write_error(error) from None
            return self._file.read(end - start)

    def close(self) -> None:
        # On a full disk, closing fails to flush data that nobody will read.
        with contextlib.suppress(OSError):
            self._file.close()


def _write_error(error: OSError) -> GradattrError:
    folder = tempfile.gettempdir()
    return GradattrError(f"The tokens cannot be written to {folder}: {error}. Set TMPDIR to a folder with room.")


class Examples:
    """Tokenized rows. Each public array has one entry per row, and is described in _COLUMNS.

    A preference pair is one row: its `tokens` and `labelled` cover both sides, and `lengths` is that of the longer
    side.
    """

    def __init__(
        self, token_file: TokenFile, tokenizer: Any, record: dict[str, Any], rows_digest: str | None = None
    ) -> None:
        self.rows_digest = rows_digest  # of the rows that these were made from, by RowsDigest
        columns = {name: np.frombuffer(column, column.typecode) for name, column in token_file.columns.items()}
        self.tokens, self.labelled, self.lengths = columns["tokens"], columns["labelled"], columns["lengths"]
        self.flags, self.hashes = columns["flags"], columns["hashes"].view(np.uint64)
        self.source, self.line, self.origin = columns["source"], columns["line"], columns["origin"]
        self.weights = columns["weights"]
        self._second, self._ends = columns["second"], columns["ends"]
        self.is_pair = self._second >= 0
        self._token_file, self._tokenizer, self._record = token_file, tokenizer, record

    def __len__(self) -> int:
        return len(self.tokens)

    def __enter__(self) -> "Examples":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._token_file.close()

    def record(self) -> dict[str, Any]:
        """Return the description of the data and options that goes into a store's header."""
        return copy.deepcopy(self._record)

    def summary(self) -> str:
        parts = [
            console.format_count(len(self), "row"),
            f"{console.format_count(int(self.tokens.sum()), 'token')} ({int(self.labelled.sum()):,} labelled)",
        ]
        names = {RowFlag.TRUNCATED: "truncated", RowFlag.NO_LABELS: "without labels", RowFlag.BAD_INPUT: "bad"}
        return ", ".join(parts) + "; " + ", ".join(f"{self.count(flag):,} {name}" for flag, name in names.items())

    def count(self, flag: RowFlag) -> int:
        return int(np.count_nonzero(self.flags & int(flag)))

    def sequences(self, row: int) -> list[Sequence]:
        """Return the row's sequence, or the chosen and rejected sequences of a pair. A bad row's sequence is empty."""
        tokens, second, weight = int(self.tokens[row]), int(self._second[row]), float(self.weights[row])
        numbers = np.frombuffer(self._read(row), _STORED, 2 * tokens).astype(np.int64)
        if second < 0:
            return [Sequence(numbers[:tokens], numbers[tokens:], weight / max(int(self.labelled[row]), 1))]
        first = tokens - second
        ids, labels, other_ids, other_labels = np.split(numbers, [first, 2 * first, 2 * first + second])
        return [Sequence(ids, labels, weight), Sequence(other_ids, other_labels, -weight)]

    def take(self, rows: np.ndarray) -> "Examples":
        """Copy these rows, in this order, to new Examples that must be closed separately. The record is unchanged."""
        token_file = TokenFile()
        for row in rows.tolist():
            sides = [Tokens(sequence.ids, sequence.labels) for sequence in self.sequences(row)]
            copied = serialize(sides, int(self.flags[row]), self.preview(row))
            location = {"source": int(self.source[row]), "line": int(self.line[row]), "origin": int(self.origin[row])}
            token_file.append(copied, **location, weight=float(self.weights[row]))
        return Examples(token_file, self._tokenizer, self.record())

    def preview(self, row: int) -> str:
        """One printable line with the start of the prompt and the start of the reply."""
        text = self._read(row)[2 * _STORED.itemsize * int(self.tokens[row]) :].decode()
        if not text and self.tokens[row]:
            ids, labels, _ = self.sequences(row)[0]
            start = int(np.argmax(labels != IGNORED))
            start = start if start > 1 else 0
            text = format_preview(self._decode(ids[:start][:128]), [self._decode(ids[start : start + 128])])
        return text if text.isprintable() else console.printable(text)

    def marked(self, row: int) -> str:
        """The printable text of the row's tokens, with each labelled run between ⟦ and ⟧."""
        if self.flags[row] & int(RowFlag.BAD_INPUT):
            return self.preview(row)
        texts = [self._mark_labels(sequence) for sequence in self.sequences(row)]
        text = texts[0] if len(texts) == 1 else f"chosen: {texts[0]}\nrejected: {texts[1]}"
        return console.printable(text, keep="\n\t")

    def _mark_labels(self, sequence: Sequence) -> str:
        text, done, seen = "", 0, ""
        for labelled, run in groupby(sequence.labels != IGNORED):
            done += len(list(run))
            # Decoding a run alone would lose the space before its first word.
            through = self._decode(sequence.ids[:done]).rstrip("\ufffd")
            piece, seen = through[len(seen) :], through
            text += f"⟦{piece}⟧" if labelled else piece
        return text

    def _decode(self, ids: np.ndarray) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids.tolist()))
        return self._tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    def _read(self, row: int) -> bytes:
        row = range(len(self))[row]
        start = int(self._ends[row - 1]) if row else 0
        return self._token_file.read(start, int(self._ends[row]))
