"""The --out of `trace`: its record, the replies that are kept for a rerun, and the results."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from gradattr.errors import GradattrError
from gradattr.explore.report import require_replaceable
from gradattr.files import RunFolder, atomic, explained
from gradattr.ownership import is_input
from gradattr.scoring.files import write_table
from gradattr.store import PathKind, kind_of, record_path

REPLIES, SCORES, REPORT, STORE = "replies.jsonl", "scores.npy", "report.html", "store"
SIDES = ("flagged", "unflagged")  # each a file of target rows, and their store
_SAMPLES = "samples"


class TraceFolder(RunFolder):
    VERB, RECORD = "trace", "trace.json"
    FIELDS = {"replies": lambda digests: isinstance(digests, list)}

    def other_settings_need(self) -> str | None:
        return None

    def begin(self) -> None:
        if not self.record:
            self.write_record({"replies": []})

    def require_unedited(self) -> None:
        path = self.folder / REPLIES
        if path.is_file() and not is_input(path) and _digest(path) not in self.record.get("replies", ()):
            raise GradattrError(
                f"{path} was edited. To trace it as it is, give --judged {path}. To sample again, add --overwrite."
            )

    def kept(self, model: str) -> Callable[[str, Callable[[], list[str]]], list[str]]:
        """Keeps each batch of replies of the model that has this digest."""

        def keep(batch: str, sample: Callable[[], list[str]]) -> list[str]:
            path = self.folder / _SAMPLES / f"{model}-{batch}.json"
            with suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
            replies = sample()
            with explained(path):
                path.parent.mkdir(exist_ok=True)
                with atomic(path) as file:
                    file.write(json.dumps(replies).encode())
            return replies

        return keep

    def write_replies(self, rows: Sequence[dict[str, Any]]) -> None:
        """Results of other replies are removed first, so that they are never taken for those of these."""
        path = self.folder / REPLIES
        with explained(path):
            if kind_of(scores := self.folder / SCORES) is PathKind.SCORES:
                scores.unlink()
                record_path(scores).unlink()
            require_replaceable(self.folder / REPORT, overwrite=False)
            (self.folder / REPORT).unlink(missing_ok=True)
            if not is_input(path):
                with atomic(path) as file:
                    write_table(file, path, (), rows)
                    file.flush()
                    earlier = [_digest(path)] if path.is_file() else []
                    self.write_record({"replies": [*earlier, _digest(Path(file.name))]})

    def write_targets(self, side: str, rows: Sequence[dict[str, Any]]) -> Path:
        with explained(path := self.folder / f"{side}.jsonl"), atomic(path) as file:
            write_table(file, path, (), rows)
        return path

    def _clashes(self) -> list[Path]:
        """Neither a store that `collect` made beforehand, nor replies that were given as --judged."""
        names = (REPLIES, SCORES, REPORT, _SAMPLES, *SIDES, *(f"{side}.jsonl" for side in SIDES))
        paths = (self.folder / name for name in names)
        return [path for path in paths if os.path.lexists(path) and not (path.name == REPLIES and is_input(path))]


def _digest(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
