"""What a writer is going to write, how much disk that takes, and whether it can continue an existing store."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gradattr.errors import OutputExists
from gradattr.store.array_record import is_npy
from gradattr.store.compare import resume_differences
from gradattr.store.header import Header
from gradattr.store.number_formats import NUMBER_FORMATS
from gradattr.store.serialization import TensorFile, array_digest
from gradattr.store.shard_folder import Manifest
from gradattr.utils.console import format_count
from gradattr.utils.files import check_free_space

_METADATA_BYTES = 500  # for each row: its loss, counts and checksums, and a typical preview of its text


def bytes_needed(header: Header, rows: int, out: str | PathLike[str]) -> int:
    """Return the peak disk use of a collection. For a .npy output, the shards and the array exist at the same time."""
    row_bytes = shard_row_bytes(header)
    if is_npy(Path(out)):
        row_bytes += sum(4 * dim + _METADATA_BYTES for dim in header.projection.dims)
    return len(header.checkpoints) * rows * row_bytes


def shard_row_bytes(header: Header) -> int:
    number_format = NUMBER_FORMATS[header.number_format]
    return sum(number_format.row_bytes(dim) for dim in header.projection.dims) + _METADATA_BYTES


@dataclass(frozen=True)
class WritePlan:
    """The store that a writer is going to fill, and which part and checkpoint of it this writer fills."""

    out: Path
    manifest: Manifest
    hashes: np.ndarray  # of each row's tokens and labels
    overwrite: bool
    attachments: dict[str, np.ndarray]  # the transform's tensors at this checkpoint
    attachments_digest: str | None
    part: tuple[int, int] = (1, 1)  # as in --part 2/4
    checkpoint: int = 0

    def shard_metadata(self, key: str) -> dict[str, Any]:
        return {
            "key": key,
            "checkpoint": self.checkpoint,
            "attached": self.attachments_digest,
            "number_format": self.manifest.header.number_format,
        }

    def part_mask(self) -> np.ndarray:
        """Return a mask of this part's rows. Parts interleave, so a row stays in its part when rows are appended."""
        index, count = self.part
        return np.arange(len(self.hashes)) % count == index - 1

    def matches(self, stored: Manifest) -> bool:
        """Return whether the stored manifest has the same settings and exactly the same rows."""
        return stored.rows == self.manifest.rows and self.continues(stored)

    def continues(self, stored: Manifest) -> bool:
        """Return whether the stored manifest has the same settings, and its rows are this plan's first rows."""
        if resume_differences(stored, self.manifest, str(self.out)):
            return False
        return array_digest(self.hashes[: stored.rows]) == stored.rows_digest

    def check_continues(self, stored: Manifest, shards: Sequence[TensorFile]) -> None:
        """Raise an error that lists the differences, unless this run can continue the store with these shards."""
        lines = resume_differences(stored, self.manifest, str(self.out))
        for shard in shards:
            is_same_checkpoint = shard.content.get("checkpoint", 0) == self.checkpoint
            digest = stored.attachments_digest_for(shard)
            if not lines and is_same_checkpoint and digest != self.attachments_digest:
                lines.append(f"  attachments: {digest} in {self.out}, but {self.attachments_digest} in this run")
        changed_row = self.first_changed_row(shards)
        data_line = f"  data: {_describe_rows(stored)} in {self.out}, but {_describe_rows(self.manifest)} in this run"
        if changed_row is not None:
            lines.append(f"{data_line}; row {changed_row} is the first stored one whose tokens or labels differ")
        elif stored.rows > len(self.hashes) or not (lines or self.continues(stored)):
            lines.append(data_line)
        if lines:
            remedy = "Use the same settings to resume it, choose another --out, or replace it with --overwrite."
            raise OutputExists("\n".join([f"{self.out} was collected with other settings:", *lines, remedy]))

    def first_changed_row(self, shards: Sequence[TensorFile]) -> int | None:
        """Return the first stored row whose hash differs from this run's, if there is one."""
        changed = []
        for shard in shards:
            rows, hashes = shard.read("row"), shard.read("hash")
            in_range = rows < len(self.hashes)
            rows, hashes = rows[in_range], hashes[in_range]
            changed += rows[hashes != self.hashes[rows]][:1].tolist()
        return min(changed, default=None)

    def check_disk_space(self, stored_rows: int = 0) -> None:
        """Raise an error unless the disk has room for all checkpoints, given that some rows are already in shards."""
        header = self.manifest.header
        needed = bytes_needed(header, len(self.hashes), self.out) - stored_rows * shard_row_bytes(header)
        attachment_bytes = len(header.checkpoints) * sum(array.nbytes for array in self.attachments.values())
        if not stored_rows:
            needed += attachment_bytes
        if is_npy(self.out):  # each dimension's record has a copy
            needed += attachment_bytes * len(header.projection.dims)
        check_free_space(self.out, needed, "Free some, choose another --out, or store fewer rows or dimensions.")


def _describe_rows(manifest: Manifest) -> str:
    return f"{format_count(manifest.rows, 'row')} (content {manifest.rows_digest})"
