"""The versioned, checksummed JSON that every file of a store describes itself with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from gradattr.errors import GradattrError

VERSION = 1
MAX_DOCUMENT_BYTES = 64_000_000
MAX_NESTING = 32


class Damaged(GradattrError):
    """A file's content is not what was written. Never raised for a file that merely could not be read."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged: {cause}. Rerun the command that made it, which redoes only what is lost.")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return Damaged, (self.path, self.cause)


def too_new(path: Path, what: str) -> GradattrError:
    return GradattrError(f"{path} uses {what}, which this version of gradattr cannot read. Upgrade gradattr.")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn the errors of reading an unexpected structure into one about the file."""
    try:
        yield
    except GradattrError:
        raise
    except (AttributeError, IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise Damaged(path, "its description cannot be read") from None


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def array_digest(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(bytes_of(array))


def bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def seal(kind: str, content: dict[str, Any]) -> str:
    document = {"format": f"gradattr-{kind}", "version": VERSION, "checksum": digest(content), "content": content}
    text = json.dumps(document)
    # Half the limit, since a safetensors file escapes this text once more.
    if len(text) > MAX_DOCUMENT_BYTES // 2 or _too_deep(document):
        raise GradattrError(
            f"A store's description may take {MAX_DOCUMENT_BYTES // 2:,} bytes and nest {MAX_NESTING} deep, "
            "and this one is past that. Select fewer parameters or data files."
        )
    return text


def unseal(text: str | bytes, path: Path, *kinds: str) -> tuple[str, dict[str, Any]]:
    """The kind and content of a document, which must be of one of these kinds."""
    with parsing(path):
        document = json.loads(text)
        kind = {f"gradattr-{kind}": kind for kind in kinds}[document["format"]]
        if document["version"] > VERSION:
            raise too_new(path, f"format version {document['version']}")
        if _too_deep(document):
            raise Damaged(path, f"its description nests more than {MAX_NESTING} deep")
        if document["version"] != VERSION or digest(document["content"]) != document["checksum"]:
            raise Damaged(path, "its description fails its checksum")
        return kind, dict(document["content"])


def read_document(path: Path, kind: str) -> dict[str, Any]:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise Damaged(path, f"it is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    return unseal(path.read_bytes(), path, kind)[1]


def _too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, (dict, list, tuple))]
    return bool(level)
