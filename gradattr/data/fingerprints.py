"""Hashes of rows, tokenizers and settings, used to decide whether a run can be resumed.

A fingerprint goes into a store's header. It is deliberately loose, so that a run can resume from an equivalent file. A
digest is strict: equal digests prove equal tokens, and it is None where that cannot be proved.
"""

import datetime
import decimal
import json
import pickle
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash

from gradattr.config.data import RowOptions, TokenOptions
from gradattr.data.chat.templates import resolve_chat_format
from gradattr.data.rows import Row

_LIBRARIES = ("transformers", "tokenizers", "jinja2")
# Attributes that only say where a tokenizer came from, or that its backend also holds.
_NOT_SETTINGS = {"name_or_path", "vocab_file", "init_kwargs", "deprecation_warnings", "_tokenizer", "_vocab", "_merges"}


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """Hash the vocabulary, special tokens, template and a sample encoding. Its files would also include paths."""
    if tokenizer is None:
        return None
    probe = tokenizer("The tokenizer's 12,345 tests:\n\tnaïve  CAFÉ, 日本語 (it's done)!", verbose=False)["input_ids"]
    parts = [sorted(tokenizer.get_vocab().items()), tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template]
    return xxhash.xxh3_128_hexdigest(json.dumps([*parts, probe], sort_keys=True).encode())


def vocabulary_record(tokenizer: Any) -> dict[str, Any]:
    """Hash the base vocabulary and list the added tokens, so that adding a token does not change the hash."""
    if tokenizer is None:
        return {}
    size, tokens = tokenizer.vocab_size, sorted(tokenizer.get_vocab().items())
    base_tokens = json.dumps([item for item in tokens if item[1] < size])
    return {
        "vocabulary": xxhash.xxh3_128_hexdigest(base_tokens.encode()),
        "added": {token: number for token, number in tokens if number >= size},
    }


class _PlainPickler(pickle.Pickler):
    """A pickler that raises TypeError for any object whose value its pickle might not capture. Nothing is unpickled."""

    def reducer_override(self, value: Any) -> Any:
        """Called for all but Python's own numbers, text and containers."""
        if isinstance(value, (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)):
            return str, (repr(value),)
        if value is str:
            return NotImplemented
        raise TypeError(f"{type(value)} cannot be hashed reliably")


class RowsDigest:
    """Hashes rows, including each value's type and the order of keys, which a chat template may render."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self._pickler = _PlainPickler(SimpleNamespace(write=self._digest.update), 4)
        self._pickler.fast = True  # no memo, so it does not matter which equal values are one object
        self._is_hashable = True

    def update(self, row: Row) -> None:
        if self._is_hashable:
            try:
                self._pickler.dump(row.values)
                if row.options:  # a row that moves to another file may be read otherwise
                    self._pickler.dump(vars(row.options))
            except (TypeError, ValueError, RecursionError):
                self._is_hashable = False

    def result(self) -> str | None:
        return self._digest.hexdigest() if self._is_hashable else None


def tokenizer_digest(tokenizer: Any) -> str | None:
    """Hash a tokenizer's whole state. Returns None unless it is a transformers class backed by `tokenizers`."""
    if tokenizer is None:
        return "none"
    from tokenizers import AddedToken

    def serialize_added_token(value: Any) -> str:
        if not isinstance(value, AddedToken):
            raise TypeError(f"{type(value)} cannot be hashed reliably")
        return repr(value)

    kind = type(tokenizer)
    if not kind.__module__.startswith("transformers.") or not hasattr(tokenizer, "backend_tokenizer"):
        return None
    tokenizer("a")  # clears any padding and truncation left by an earlier call, as gradattr's calls do
    settings = {key: value for key, value in vars(tokenizer).items() if key not in _NOT_SETTINGS}
    try:
        state = (
            json.dumps(settings, sort_keys=True, default=serialize_added_token) + tokenizer.backend_tokenizer.to_str()
        )
    except Exception:  # tokenizers raises the base class for a step that is written in Python
        return None
    return xxhash.xxh3_128_hexdigest(f"{kind}{state}".encode())


def settings_digest(
    tokenizer: str, rows: RowOptions, tokens: TokenOptions, vocabulary: int, context: int | None
) -> str:
    """Hash everything but the rows that affects tokens, including this package's code. `tokenizer` is its digest."""
    parts = [tokenizer, asdict(rows), asdict(tokens), resolve_chat_format(tokens.chat_format), vocabulary, context]
    digest = xxhash.xxh3_128(json.dumps([*parts, *map(version, _LIBRARIES)]).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
