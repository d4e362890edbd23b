"""From a store to a .npy file with its record."""

from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.documents import Damaged
from gradattr.store.facts import FACT_TYPES, pack_texts
from gradattr.store.folder import Identity
from gradattr.store.reader import Store, shard_rows_of
from gradattr.store.record import ATTACHMENT_PREFIX, Record, record_path, write_array


def export_dimension(store: Store, identity: Identity, dim: int, out: Path, scratch: Path | None = None) -> None:
    rows = shard_rows_of(store)
    assert rows is not None

    def tensors() -> dict[str, np.ndarray]:
        return {
            **row_tensors(store),
            f"scale.{dim}": np.ones(len(store)),
            f"norm.{dim}": rows.column(f"norm.{dim}"),
            **{ATTACHMENT_PREFIX + name: array for name, array in store.attachments.items()},
        }

    write_array(out, (len(store), dim), store.blocks(dim), "record", identity.to_json(), tensors, scratch)


def row_tensors(store: Store) -> dict[str, np.ndarray]:
    """The columns that a record keeps about each row; none for a bare array."""
    if not (rows := shard_rows_of(store)):
        return {}
    facts = store.facts()
    previews, ends = pack_texts(facts.preview)
    columns = {name: getattr(facts, name) for name in FACT_TYPES}
    columns |= {"row": np.arange(len(store), dtype="<i8"), "hash": rows.column("hash")}
    return columns | {"preview": previews, "preview_end": ends}


def require_replaceable(out: Path, kind: str, identity: Identity | None = None) -> None:
    """Refuse to write over anything but our own file of this kind, and of this identity if one is given."""
    if not out.exists() and not record_path(out).exists():
        return
    try:
        record = Record(out)
        same = identity is None or all(
            record.tensors.content.get(name) == getattr(identity, name) for name in ("key", "rows_digest")
        )
        if not out.exists() or (record.tensors.kind == kind and same and not record.was_replaced(record.intact())):
            return
    except (Damaged, FileNotFoundError):
        pass
    taken = out if out.exists() else record_path(out)
    raise GradattrError(f"{taken} exists and holds something else. Choose another --out, or pass --overwrite.")


def require_not_input(out: Path, inputs: list[Store]) -> None:
    if out.is_dir():
        raise GradattrError(f"{out} is a folder. --out must name a file.")
    for store in inputs:
        if out.exists() and store.path.exists() and out.samefile(store.path):
            raise GradattrError(f"{out} is also an input. Choose another --out.")
