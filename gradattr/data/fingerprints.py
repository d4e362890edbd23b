"""Hashes of what tokens are made from.

A fingerprint goes into a store's header. It is loose on purpose, so that a run can be resumed from an equivalent file.
A digest is strict: equal digests prove equal tokens, and where nothing can prove that, there is none.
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
from gradattr.data.chat_templates import resolve_chat_format
from gradattr.data.rows import Row

_LIBRARIES = ("transformers", "tokenizers", "jinja2")
# What only says where a tokenizer came from, or is held by its backend as well.
_NOT_SETTINGS = {"name_or_path", "vocab_file", "init_kwargs", "deprecation_warnings", "_tokenizer", "_vocab", "_merges"}


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """By vocabulary, special tokens, template and behaviour. Its files also hold paths, versions and padding."""
    if tokenizer is None:
        return None
    probe = tokenizer("The tokenizer's 12,345 tests:\n\tnaïve  CAFÉ, 日本語 (it's done)!", verbose=False)["input_ids"]
    facts = [sorted(tokenizer.get_vocab().items()), tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template]
    return xxhash.xxh3_128_hexdigest(json.dumps([*facts, probe], sort_keys=True).encode())


def vocabulary_record(tokenizer: Any) -> dict[str, Any]:
    """Which id each token has. Added ones are listed, so that one more of them does not make another vocabulary."""
    if tokenizer is None:
        return {}
    size, tokens = tokenizer.vocab_size, sorted(tokenizer.get_vocab().items())
    own = json.dumps([item for item in tokens if item[1] < size])
    return {
        "vocabulary": xxhash.xxh3_128_hexdigest(own.encode()),
        "added": {token: number for token, number in tokens if number >= size},
    }


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for all but Python's own numbers, text and containers."""
        if isinstance(value, (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)):
            return str, (repr(value),)
        if value is str:
            return NotImplemented
        raise TypeError(f"what {type(value)} stands for cannot be seen")


class RowsDigest:
    """Of every value with its type, and of the order of keys, which a chat template may show."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self._pickler = _PlainPickler(SimpleNamespace(write=self._digest.update), 4)
        self._pickler.fast = True  # no memo, so it does not matter which equal values are one object
        self._plain = True

    def update(self, row: Row) -> None:
        if self._plain:
            try:
                self._pickler.dump(row.values)
                if row.options:  # a row that moves to another file may be read otherwise
                    self._pickler.dump(vars(row.options))
            except (TypeError, ValueError, RecursionError):
                self._plain = False

    def result(self) -> str | None:
        return self._digest.hexdigest() if self._plain else None


def tokenizer_digest(tokenizer: Any) -> str | None:
    """Only for transformers' own classes over `tokenizers`, whose whole state can be written out."""
    if tokenizer is None:
        return "none"
    from tokenizers import AddedToken

    def spelled(value: Any) -> str:
        if not isinstance(value, AddedToken):
            raise TypeError(f"what {type(value)} stands for cannot be seen")
        return repr(value)

    kind = type(tokenizer)
    if not kind.__module__.startswith("transformers.") or not hasattr(tokenizer, "backend_tokenizer"):
        return None
    tokenizer("a")  # as every call of ours does, this clears the padding and truncation that another call left
    settings = {key: value for key, value in vars(tokenizer).items() if key not in _NOT_SETTINGS}
    try:
        state = json.dumps(settings, sort_keys=True, default=spelled) + tokenizer.backend_tokenizer.to_str()
    except Exception:  # tokenizers raises the base class for a step that is written in Python
        return None
    return xxhash.xxh3_128_hexdigest(f"{kind}{state}".encode())


def settings_digest(
    tokenizer: str, rows: RowOptions, tokens: TokenOptions, vocabulary: int, context: int | None
) -> str:
    """`tokenizer` is its digest. The code counts too, since a later release may read a row otherwise."""
    facts = [tokenizer, asdict(rows), asdict(tokens), resolve_chat_format(tokens.chat_format), vocabulary, context]
    digest = xxhash.xxh3_128(json.dumps([*facts, *map(version, _LIBRARIES)]).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
