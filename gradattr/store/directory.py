"""A store's folder: its files, and what they add up to."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gradattr.errors import GradattrError
from gradattr.store.header import Header, header_from_json, header_to_json
from gradattr.store.serialization import Damaged, TensorFile, parsing, read_document, seal
from gradattr.store.shard import Shard, open_shard
from gradattr.utils.files import TEMPORARY, atomic_write, read_first_bytes
from gradattr.utils.outputs import is_input

HEADER = "header.json"
NEXT_HEADER = "header.next.json"  # a replacement that is still being collected
LOCKS = ".locks"
MAX_ROWS = 2**31 - 1
_GENERATION = re.compile(r"shards-([1-9][0-9]{0,8})")
_SHARD = re.compile(r"shard-.*\.safetensors")
_APPEND = re.compile(r"append-[0-9]+\.json")
_ATTACHMENTS = re.compile(r"attachments(-[0-9]+)?\.safetensors")
_UNLINKED = re.compile(r"\.nfs[0-9a-fA-F]+")  # what NFS calls a deleted file until it is closed
_MARK = b'{"format": "gradattr-store"'
_APPEND_MARK = b'{"format": "gradattr-append"'
_TENSOR_MARKS = (b'"__metadata__": {"gradattr"', rb"\"format\": \"gradattr-")  # two, as one may be damaged


@dataclass(frozen=True)
class Manifest:
    """Which result a folder or a record holds: its header, and digests of its settings, rows and attachments."""

    header: Header
    key: str  # digest of all that must match on resume; every shard repeats it
    rows: int
    rows_digest: str  # of the rows' hashes, in order
    attachments: str | None  # digest of the attachments; in a series, each checkpoint's shards have it instead

    @property
    def checkpoints(self) -> range:
        return range(len(self.header.checkpoints))

    def attached_to(self, tensors: TensorFile) -> str | None:
        """The digest of the attachments that go with this shard or record."""
        return self.attachments or tensors.content.get("attached")

    def to_json(self) -> dict:
        return vars(self) | {"header": header_to_json(self.header)}


def manifest_from_json(content: dict, path: Path) -> Manifest:
    with parsing(path):
        header = header_from_json(content["header"], path)
        if not isinstance(content["rows"], int) or not 0 < content["rows"] <= MAX_ROWS:
            raise Damaged(path, f"its number of rows is not between 1 and {MAX_ROWS:,}")
        return Manifest(header, content["key"], content["rows"], content["rows_digest"], content["attachments"])


@dataclass(frozen=True)
class Generation:
    """A header and the folder of shards that it names. A store has a second only while it is being replaced."""

    manifest: Manifest
    folder: Path
    damaged: tuple[Damaged, ...] = ()  # append files that could not be read

    def attachments_path(self, checkpoint: int) -> Path:
        number = f"-{checkpoint}" if len(self.manifest.checkpoints) > 1 else ""
        return self.folder / f"attachments{number}.safetensors"


@dataclass
class FolderState:
    """The shards that a generation has so far, and its files that are damaged."""

    generation: Generation
    shards: list[Shard] = field(default_factory=list)
    damaged: list[Damaged] = field(default_factory=list)

    def covered(self, rows: int) -> np.ndarray:
        """A mask of [checkpoints, rows]."""
        mask = np.zeros((len(self.generation.manifest.checkpoints), rows), bool)
        for shard in self.shards:
            mask[shard.checkpoint, shard.rows[shard.rows < rows]] = True
        return mask

    def shards_of(self, checkpoint: int) -> list[Shard]:
        return [shard for shard in self.shards if shard.checkpoint == checkpoint]

    def attached(self, checkpoint: int) -> str | None:
        manifest, shards = self.generation.manifest, self.shards_of(checkpoint)
        return manifest.attached_to(shards[0].tensors) if shards else manifest.attachments

    @property
    def rows(self) -> int:
        """Shards reach past the header's count only when an append file was lost."""
        return max([self.generation.manifest.rows, *(int(shard.rows[-1]) + 1 for shard in self.shards)])

    @property
    def complete(self) -> bool:
        return not self.damaged and self.rows == self.generation.manifest.rows and bool(self.covered(self.rows).all())

    def verify(self, wanted: np.ndarray | None = None, first_checkpoint: int = 0) -> None:
        """Read the vectors of every shard, or of those with a wanted row, and set aside the shards that fail."""
        for shard in [shard for shard in self.shards if shard.checkpoint >= first_checkpoint]:
            try:
                if wanted is None or wanted[shard.rows[shard.rows < len(wanted)]].any():
                    shard.verify()
            except Damaged as error:
                self.shards.remove(shard)
                self.damaged.append(error)
            except FileNotFoundError:  # another writer found it damaged first
                self.shards.remove(shard)


def is_ours(root: Path) -> bool:
    """Whether the folder is a store, what is left of one, or empty."""
    if not root.is_dir():
        return False
    names = os.listdir(root)
    if is_our_header(root / HEADER):
        return True
    if any(is_our_file(path) for folder in generation_folders(root) for path in shard_paths(folder)):
        return True
    if LOCKS in names:  # a run has begun, though its header may not show here yet
        names = [name for name in names if not _GENERATION.fullmatch(name)]
    return all(name == LOCKS or TEMPORARY.fullmatch(name) or _UNLINKED.fullmatch(name) for name in names)


def is_our_header(path: Path) -> bool:
    return read_first_bytes(path, len(_MARK)) == _MARK


def is_store_name(name: str) -> bool:
    return name in (HEADER, NEXT_HEADER, LOCKS) or bool(_GENERATION.fullmatch(name))


def is_our_file(path: Path) -> bool:
    """Whether gradattr wrote this shard, record or other file of a store, even if it is damaged or empty."""
    if TEMPORARY.fullmatch(path.name):
        return True
    head = read_first_bytes(path, 128)
    if _APPEND.fullmatch(path.name):
        with suppress(Damaged, OSError):
            return bool(read_document(path, "append"))
        text = path.read_bytes() if path.is_file() else b"}"
        return _APPEND_MARK.startswith(text[: len(_APPEND_MARK)]) and text.count(b"{") > text.count(b"}")  # cut short
    return any(mark in head for mark in _TENSOR_MARKS) or (not head.strip(b"\0") and path.is_file())


def read_generation(root: Path, name: str = HEADER) -> Generation | None:
    path = root / name
    try:
        content = read_document(path, "store")
    except FileNotFoundError:
        return None
    manifest, damaged = manifest_from_json(content, path), []
    if not _GENERATION.fullmatch(str(content.get("folder"))):
        raise Damaged(path, "it names no folder of shards")
    folder = root / content["folder"]
    for append in filter(lambda path: _APPEND.fullmatch(path.name), files_in(folder)):
        try:
            longer = manifest_from_json(read_document(append, "append"), append)
        except Damaged as error:
            damaged.append(error)
        else:
            _require_member(append, longer.key, manifest)
            manifest = max(manifest, longer, key=lambda item: item.rows)
    return Generation(manifest, folder, tuple(damaged))


def readable_generation(root: Path, name: str) -> Generation | None:
    with suppress(Damaged):
        return read_generation(root, name)
    return None


def generation_of(root: Path) -> Generation:
    if not is_ours(root):
        raise GradattrError(f"{root} is a folder but not a store. Name the --out of a `gradattr collect` run.")
    if generation := read_generation(root):
        return generation
    if holds_rows(generation_folders(root)):
        raise GradattrError(f"{root / HEADER} is missing. Put it back, or collect the store again with --overwrite.")
    raise GradattrError(f"{root} is not a store yet: it has no {HEADER}. Run or rerun `gradattr collect`.")


def write_header(generation: Generation, name: str, *, new: bool) -> None:
    with atomic_write(generation.folder.parent / name, new=new) as file:
        file.write(seal("store", {"folder": generation.folder.name, **generation.manifest.to_json()}).encode())


def write_append(generation: Generation, longer: Manifest) -> Generation:
    with atomic_write(generation.folder / f"append-{longer.rows}.json") as file:
        file.write(seal("append", longer.to_json()).encode())
    return replace(generation, manifest=longer)


def scan_folder(generation: Generation) -> FolderState:
    """Open every shard, checking all but the vectors."""
    result = FolderState(generation, damaged=list(generation.damaged))
    for path in shard_paths(generation.folder):
        try:
            with parsing(path):
                tensors = TensorFile(path, "shard")
                _require_member(path, tensors.content["key"], generation.manifest)
                shard = open_shard(tensors)
                dims = generation.manifest.header.projection.dims
                listed = shard.checkpoint in generation.manifest.checkpoints
                if set(shard.vectors) != set(dims) or not listed or shard.rows[-1] >= MAX_ROWS:
                    raise Damaged(path, "it does not fit the store's header")
                result.shards.append(shard)
        except Damaged as error:
            result.damaged.append(error)
        except FileNotFoundError:  # another writer found it damaged first
            continue
    return result


def shard_paths(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if _SHARD.fullmatch(path.name)]


def holds_rows(folders: Iterable[Path]) -> bool:
    return any(map(shard_paths, folders))


def generation_folders(root: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in files_in(root) if _GENERATION.fullmatch(path.name) and path.is_dir()]
    return sorted(folders, key=_number)


def new_generation_folder(root: Path, *named: Generation | None) -> Path:
    taken = generation_folders(root) + [generation.folder for generation in named if generation]
    return root / f"shards-{max(map(_number, taken), default=0) + 1}"


def superseded_folders(root: Path) -> list[Path]:
    """Folders of shards from before the one that the header names. Numbers only grow."""
    current, staged = (readable_generation(root, name) for name in (HEADER, NEXT_HEADER))
    older = [path for path in generation_folders(root) if current and _number(path) < _number(current.folder)]
    return [path for path in older if not staged or path != staged.folder]


def remove_generation(folder: Path) -> None:
    """Delete the files that we write, and the folder unless the user keeps something else in it."""
    for path in files_in(folder):
        if any(pattern.fullmatch(path.name) for pattern in (_SHARD, _APPEND, _ATTACHMENTS, TEMPORARY)):
            with suppress(FileNotFoundError):
                if is_our_file(path) and not is_input(path):
                    path.unlink()
    with suppress(OSError):
        folder.rmdir()


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _number(folder: Path) -> int:
    return int(folder.name.removeprefix("shards-"))


def _require_member(path: Path, key: str, manifest: Manifest) -> None:
    if key != manifest.key:
        raise GradattrError(f"{path} was collected with other settings than this store's. Move it out of the folder.")
