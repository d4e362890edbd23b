"""Manages the output folder of `trace`, which holds the results and the sampled replies that a rerun reuses."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from gradattr.attribution.score_tables import write_table
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_unchanged_array
from gradattr.store.shard_folder import is_store_file
from gradattr.utils.files import wrap_os_errors
from gradattr.utils.outputs import is_input, matches_checksum
from gradattr.utils.run_folder import RunFolder

REPLIES, SCORES, TOKENS, REPORT, STORE = "replies.jsonl", "scores.npy", "tokens.parquet", "report.html", "store"
SIDES = ("flagged", "unflagged")  # each a file of target rows, and their store
_SAMPLES, _TEMPLATE = "samples", "chat-template.jinja"
_REPAIR = re.compile(r"(masked|clean)(-\d+)?\..+")
_TARGETS = tuple(f"{side}.jsonl" for side in SIDES)
_RESULTS = (REPORT, TOKENS, SCORES, f"{SCORES}.record", _TEMPLATE, *_TARGETS)


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """Return a path that does not exist yet, since an earlier trace or its commands may have used the first."""
    paths = (folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


class TraceFolder(RunFolder):
    """After unrolling, trace.json also has the options that load the `model` and that collect the `stores`."""

    RECORD = "trace.json"
    # The store is left out, because `collect` may have made it beforehand.
    OUTPUTS = "|".join([REPLIES, SCORES, TOKENS, REPORT, _SAMPLES, *SIDES, *_TARGETS])
    # Before folders had a manifest, `replies` listed the digests of that file. It is empty now.
    FIELDS = {"replies": lambda digests: isinstance(digests, list)}

    def begin(self) -> None:
        self.check(*(name for name in _RESULTS if name not in self._unverifiable()))
        if not self.record:
            self.write_record({"replies": []})

    def check_unedited(self) -> None:
        """Refuse edited replies. --overwrite skips this, though not the check of the results in `begin`."""
        path = self.folder / REPLIES
        if not is_input(path) and self.first_changed(REPLIES):
            raise GradattrError(
                f"{path} was edited. To trace it as it is, give --judged {path}. To sample again, add --overwrite."
            )

    def kept(self, model: str) -> Callable[[str, Callable[[], list[str]]], list[str]]:
        """Return a function that caches each batch of replies. `model` is a digest of the model that samples them."""

        def keep(batch: str, sample: Callable[[], list[str]]) -> list[str]:
            name = f"{_SAMPLES}/{model}-{batch}.json"
            with suppress(OSError, ValueError):
                return json.loads((self.folder / name).read_bytes())
            self.check(name)
            replies = sample()
            with self.write(name) as file:
                file.write(json.dumps(replies).encode())
            return replies

        return keep

    def write_replies(self, rows: Sequence[dict[str, Any]]) -> None:
        """Write the replies, after removing the results of earlier ones so that the two are never mixed."""
        for name in self._unverifiable():
            with wrap_os_errors(self.folder / name):
                (self.folder / name).rename(self.folder / f"old-{name}")
        for name in (*_RESULTS, *filter(_REPAIR.fullmatch, self.listed())):
            self.remove(name)
        if not is_input(path := self.folder / REPLIES):
            with self.write(REPLIES, overwrite=True) as file:
                write_table(file, path, (), rows)
        self.write_record({"replies": []})

    def write_targets(self, side: str, rows: Sequence[dict[str, Any]]) -> Path:
        path = self.folder / f"{side}.jsonl"
        with self.write(path.name) as file:
            write_table(file, path, (), rows)
        return path

    @contextmanager
    def write_repair(self, stem: str, suffix: str) -> Iterator[tuple[Path, BinaryIO]]:
        """Write repaired data. If the user has edited the last trace's file, or is tracing it, this gets a new name."""
        path = unused_path(self.folder, stem, suffix)
        with self.write(path.name) as file:
            yield path, file

    def write_template(self, text: str) -> str:
        """Save a chat template that came from the checkpoint, so that a printed command can name it."""
        with self.write(_TEMPLATE) as file:
            file.write(text.encode())
        return str(self.folder / _TEMPLATE)

    def _unverifiable(self) -> list[str]:
        """Files of an earlier release that may have been edited, which are kept under another name."""
        paths = (self.folder / name for name in (REPORT, *_TARGETS) if self.record.get("replies"))
        free = (path for path in paths if not os.path.lexists(self.folder / f"old-{path.name}"))
        return [path.name for path in free if path.is_file() and not is_input(path)]

    def _recognize(self, path: Path) -> bool:
        if path.name == REPLIES:
            return xxhash.xxh3_64_hexdigest(path.read_bytes()) in self.record.get("replies", ())
        if path.name in (REPORT, TOKENS):
            return matches_checksum(path)
        return is_unchanged_array(path) if path.name == SCORES else path.suffix == ".record" and is_store_file(path)
