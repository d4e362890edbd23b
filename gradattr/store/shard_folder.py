"""The files in a store's folder. The reader and the writer both use this module to find out what a folder holds.

    header.json         describes the store, and names its folder of shards
    shards-1/           the shards, which never change once they are written
    header.next.json    only during --overwrite: describes the replacement, whose shards go to shards-2/

When a replacement is complete, renaming header.next.json to header.json switches to it in one atomic step.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError, OutputExists
from gradattr.store.header import MAX_LISTED, Header, first_few, header_from_json, header_to_json
from gradattr.store.serialization import Damaged, TensorFile, encode_document, parsing, read_document
from gradattr.store.shard import Shard, open_shard
from gradattr.utils.console import format_count
from gradattr.utils.files import TEMPORARY_NAME, atomic_write, read_first_bytes, remove_temporary_files
from gradattr.utils.outputs import is_input

HEADER = "header.json"
NEXT_HEADER = "header.next.json"
LOCKS = ".locks"
MAX_ROWS = 2**31 - 1
_SHARD_FOLDER = re.compile(r"shards-[1-9][0-9]{0,8}")
_SHARD = re.compile(r"shard-.*\.safetensors")
_APPEND = re.compile(r"append-[0-9]+\.json")  # earlier releases wrote a longer store's header to such a file
_ATTACHMENTS = re.compile(r"attachments(-[0-9]+)?\.safetensors")
_NFS_DELETED = re.compile(r"\.nfs[0-9a-fA-F]+")  # NFS keeps a deleted file under such a name until it is closed
_HEADER_START = b'{"format": "gradattr-store"'
# A safetensors file starts with both of the first two, so it is recognized even if one is damaged.
_MARKS = (b'"__metadata__": {"gradattr"', rb"\"format\": \"gradattr-", b'{"format": "gradattr-append"')


@dataclass(frozen=True)
class Manifest:
    """Identifies a store's content: its header, and digests of its settings, rows and attachments."""

    header: Header
    key: str  # digest of all the settings that must match on resume; every shard repeats it
    rows: int
    rows_digest: str  # digest of the rows' hashes, in order
    attachments: str | None  # digest of the attachments; with several checkpoints, the shards have it instead

    @property
    def checkpoints(self) -> range:
        return range(len(self.header.checkpoints))

    def attachments_digest_for(self, shard: TensorFile) -> str | None:
        """Return the digest of the attachments that belong to a shard or record."""
        return self.attachments or shard.content.get("attached")

    def to_json(self) -> dict:
        return vars(self) | {"header": header_to_json(self.header)}


def manifest_from_json(content: dict, path: Path) -> Manifest:
    with parsing(path):
        header = header_from_json(content["header"], path)
        if not isinstance(content["rows"], int) or not 0 < content["rows"] <= MAX_ROWS:
            raise Damaged(path, f"its number of rows is not between 1 and {MAX_ROWS:,}")
        return Manifest(header, content["key"], content["rows"], content["rows_digest"], content["attachments"])


@dataclass
class ShardFolder:
    """A `shards-N` folder and the manifest that describes it. `shards` is empty until `open_shards` is called."""

    path: Path
    manifest: Manifest
    shards: list[Shard] = field(default_factory=list)
    damaged: list[Damaged] = field(default_factory=list)

    def open_shards(self) -> "ShardFolder":
        """Open every shard, check everything in it except the vectors, and return self."""
        self.shards = []
        dims = set(self.manifest.header.projection.dims)
        for path in shard_paths(self.path):
            try:
                with parsing(path):
                    tensors = TensorFile(path, "shard")
                    _check_key(path, tensors.content["key"], self.manifest)
                    shard = open_shard(tensors)
                has_known_checkpoint = shard.checkpoint in self.manifest.checkpoints
                if set(shard.vectors) != dims or not has_known_checkpoint or shard.rows[-1] >= MAX_ROWS:
                    raise Damaged(path, "it does not match the store's header")
                self.shards.append(shard)
            except Damaged as error:
                self.damaged.append(error)
            except FileNotFoundError:  # another writer found it damaged, and deleted it
                continue
        return self

    def verify(self, row_mask: np.ndarray | None = None, first_checkpoint: int = 0) -> None:
        """Check the vectors of all shards, or of those with a row in the mask. Bad shards move to `damaged`."""
        for shard in list(self.shards):
            if shard.checkpoint < first_checkpoint:
                continue
            if row_mask is not None and not row_mask[shard.rows[shard.rows < len(row_mask)]].any():
                continue
            try:
                shard.verify()
            except Damaged as error:
                self.shards.remove(shard)
                self.damaged.append(error)
            except FileNotFoundError:  # another writer found it damaged, and deleted it
                self.shards.remove(shard)

    @property
    def row_count(self) -> int:
        """The manifest's number of rows, or more if the header of appended rows was lost."""
        return max([self.manifest.rows, *(int(shard.rows[-1]) + 1 for shard in self.shards)])

    @property
    def is_complete(self) -> bool:
        return not self.damaged and not self.describe_missing()

    def describe_missing(self) -> list[str]:
        """Describe the rows that no shard has, with one text for each checkpoint that lacks some."""
        texts, masks = [], self.stored_mask(self.row_count)
        for checkpoint, stored in enumerate(masks):
            missing = np.flatnonzero(~stored)
            if len(missing):
                where = f" of checkpoint {checkpoint}" if len(masks) > 1 else ""
                texts.append(
                    f"{len(missing):,} of {format_count(len(stored), 'row')}{where}: {_format_ranges(missing)}"
                )
        if self.row_count > self.manifest.rows:
            texts.append("the header of its appended rows")
        return texts

    def stored_mask(self, row_count: int) -> np.ndarray:
        """Return a [checkpoints, row_count] mask of the rows that are in some shard."""
        mask = np.zeros((len(self.manifest.checkpoints), row_count), bool)
        for shard in self.shards:
            mask[shard.checkpoint, shard.rows[shard.rows < row_count]] = True
        return mask

    def shards_of(self, checkpoint: int) -> list[Shard]:
        return [shard for shard in self.shards if shard.checkpoint == checkpoint]

    def attachments_path(self, checkpoint: int) -> Path:
        suffix = f"-{checkpoint}" if len(self.manifest.checkpoints) > 1 else ""
        return self.path / f"attachments{suffix}.safetensors"

    def attachments_digest(self, checkpoint: int) -> str | None:
        shards = self.shards_of(checkpoint)
        return self.manifest.attachments_digest_for(shards[0].tensors) if shards else self.manifest.attachments

    def write_header(self, name: str, *, new: bool = False) -> None:
        with atomic_write(self.path.parent / name, new=new) as file:
            file.write(encode_document("store", {"folder": self.path.name, **self.manifest.to_json()}).encode())


def read_header_file(root: Path, name: str = HEADER) -> ShardFolder | None:
    """Return the folder of shards that a header describes, or None if there is no such header."""
    path = root / name
    try:
        content = read_document(path, "store")
        manifest = manifest_from_json(content, path)
        if not _SHARD_FOLDER.fullmatch(str(content.get("folder"))):
            raise Damaged(path, "it names no folder of shards")
        for append in files_in(root / content["folder"], _APPEND):
            appended = manifest_from_json(read_document(append, "append"), append)
            _check_key(append, appended.key, manifest)
            manifest = max(manifest, appended, key=lambda item: item.rows)
    except FileNotFoundError:
        return None
    except Damaged as error:
        raise GradattrError(
            f"{error.path} is damaged: {error.cause}. Put back a copy of it, or remove it and run collect again."
        ) from None
    return ShardFolder(root / content["folder"], manifest)


def missing_header_error(root: Path) -> GradattrError:
    return OutputExists(
        f"{root / HEADER} is missing. Put it back, or collect the store again with --overwrite. "
        "On a shared disk, if another part has only just started, rerun this command in a minute."
    )


def current_shard_folder(root: Path) -> ShardFolder:
    """Return the folder that header.json names, or raise an error that says why there is none."""
    if not is_store_folder(root):
        raise GradattrError(f"{root} is a folder but not a store. Name the --out of a `gradattr collect` run.")
    if folder := read_header_file(root):
        return folder
    if has_shards(root):
        raise missing_header_error(root)
    raise GradattrError(f"{root} is not a store yet: it has no {HEADER}. Run or rerun `gradattr collect`.")


def is_store_folder(root: Path) -> bool:
    """Return whether the folder is a store, the remains of one, or empty."""
    if not root.is_dir():
        return False
    names = os.listdir(root)
    if read_first_bytes(root / HEADER, len(_HEADER_START)) == _HEADER_START:
        return True
    if any(is_store_file(path) for folder in shard_folders(root) for path in shard_paths(folder)):
        return True
    if LOCKS in names:  # a run has begun, although NFS may not show its header yet
        names = [name for name in names if not _SHARD_FOLDER.fullmatch(name)]
    return all(name == LOCKS or TEMPORARY_NAME.fullmatch(name) or _NFS_DELETED.fullmatch(name) for name in names)


def is_store_name(name: str) -> bool:
    """Return whether a store uses this name at the top of its folder."""
    return name in (HEADER, NEXT_HEADER, LOCKS) or bool(_SHARD_FOLDER.fullmatch(name))


def is_store_file(path: Path) -> bool:
    """Return whether gradattr wrote this shard, record or append file, even if it is now damaged or empty."""
    if not path.is_file():
        return False
    head = read_first_bytes(path, 128)
    return any(mark in head for mark in _MARKS) or not head.strip(b"\0")


def files_in(folder: Path, pattern: re.Pattern[str] | None = None) -> list[Path]:
    """List a folder in order, or only the names that match. A missing folder counts as empty."""
    try:
        return sorted(path for path in folder.iterdir() if pattern is None or pattern.fullmatch(path.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def shard_paths(folder: Path) -> list[Path]:
    return files_in(folder, _SHARD)


def shard_folders(root: Path) -> list[Path]:
    """List a store's `shards-N` folders, oldest first."""
    return sorted(filter(Path.is_dir, files_in(root, _SHARD_FOLDER)), key=_folder_number)


def has_shards(root: Path) -> bool:
    return any(map(shard_paths, shard_folders(root)))


def next_shard_folder(root: Path) -> Path:
    """Return a `shards-N` path that is newer than any that exists, or that a header names."""
    named = [folder.path for name in (HEADER, NEXT_HEADER) if (folder := read_header_file(root, name))]
    return root / f"shards-{max(map(_folder_number, shard_folders(root) + named), default=0) + 1}"


def replaced_shard_folders(root: Path) -> list[Path]:
    """List the folders of shards that are older than the current one, and so can be deleted."""
    current, replacement = read_header_file(root), read_header_file(root, NEXT_HEADER)
    if current is None:
        return []
    older = [path for path in shard_folders(root) if _folder_number(path) < _folder_number(current.path)]
    return [path for path in older if replacement is None or path != replacement.path]


def remove_shard_folder(folder: Path) -> None:
    """Delete the files that gradattr wrote, and then the folder unless the user keeps something else in it."""
    remove_temporary_files(folder, alone=True)
    for pattern in (_SHARD, _APPEND, _ATTACHMENTS):
        for path in files_in(folder, pattern):
            with suppress(FileNotFoundError):
                if is_store_file(path) and not is_input(path):
                    path.unlink()
    with suppress(OSError):
        folder.rmdir()


def _format_ranges(rows: np.ndarray) -> str:
    """Format ascending row numbers like "2-4, 6, 8-9"."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1)[: MAX_LISTED + 1] + 1)
    return first_few([f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs], MAX_LISTED)


def _folder_number(folder: Path) -> int:
    return int(folder.name.removeprefix("shards-"))


def _check_key(path: Path, key: str, manifest: Manifest) -> None:
    if key != manifest.key:
        raise GradattrError(f"{path} was collected with other settings than this store's. Move it out of the folder.")
