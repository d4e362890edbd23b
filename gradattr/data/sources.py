"""What the user's data argument stands for: files, hub data sets, or objects that are already in Python."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.config.declare import flag
from gradattr.data.arrow_files import typed_batches
from gradattr.data.objects import dataset_batches, object_reader, read_sequence
from gradattr.data.readers import KINDS, file_reader, kind_of
from gradattr.data.schema import ShapeDetector, format_list
from gradattr.data.text_files import RawRow, TextFile
from gradattr.errors import GradattrError, did_you_mean
from gradattr.utils import console

# What datasets keeps beside the shards that hold its rows.
_BESIDE_SHARDS = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# A stream cannot give train[:10%], train+test or all.
_ONE_SPLIT = re.compile(r"(?!all$)[\w.]+")


@dataclass(frozen=True)
class Source:
    """One file, one split or one Python object. Each call of `read` starts from its first row."""

    name: str
    path: str | None
    read: Callable[[], Iterator[RawRow]]
    kind: str | None = None  # of a file: json, table, text, parquet or arrow
    revision: str | None = None  # the commit of a hub data set
    options: dict[str, Any] | None = None  # its own column options
    file: TextFile | None = None  # if it is JSON, a table or plain text
    batches: Callable[[], Iterator[Any]] | None = None  # its rows as Arrow record batches, if they have Arrow types


# From a source's number and name, the options that it has of its own.
OwnOptions = Callable[[int, str], dict[str, Any] | None]


def find_sources(
    data: Any, options: RowOptions, prefix: str, pinned: Mapping[str, str], own_options: OwnOptions
) -> list[Source]:
    """`pinned` has the commits at which hub data sets were read before."""
    names = _names(data)
    if options.data_revision and not (names and all(map(_is_hub_name, names))):
        raise GradattrError(f"Only a hub data set has revisions. Drop {flag(prefix + 'data_revision')}.")
    if names is None:
        if options.subset or (options.split and not _has_splits(data)):
            raise _no_splits("Data passed in Python", prefix)
        data = _pick_split(data, "The DatasetDict", options, prefix) if _has_splits(data) else data
        return [Source(f"<{type(data).__name__}>", None, object_reader(data), batches=dataset_batches(data))]
    sources: list[Source] = []
    for name in names:
        path = Path(os.path.expanduser(name))
        if _is_hub_name(name) or _is_dataset_folder(path, options):
            local = str(path.absolute()) if path.is_dir() else None
            source = _dataset_source(name, local, options, prefix, pinned.get(name) or options.data_revision)
            sources.append(replace(source, options=own_options(len(sources), name)))
            continue
        files = _files(name, path)
        if options.split or options.subset:
            raise _no_splits(name, prefix)
        if len(files) > 1:
            console.note(f"{name}: reading {len(files):,} files in turn: {format_list(shown for shown, _ in files)}.")
        for shown, file in files:
            sources.append(_file_source(shown, file.absolute(), options, own_options(len(sources), shown), prefix))
    return sources


def _file_source(
    name: str, path: Path, options: RowOptions, file_options: dict[str, Any] | None, prefix: str
) -> Source:
    file, options = TextFile(name, path), options.for_file(file_options)
    read, kind = file_reader(file, options.text_rows, ShapeDetector(options, prefix).known_columns())
    source = Source(name, str(path), read, kind, options=file_options)
    if kind in ("parquet", "arrow"):
        return replace(source, batches=partial(typed_batches, name, path, kind))
    return replace(source, file=file)


def _has_splits(data: Any) -> bool:
    return type(data).__name__.endswith("DatasetDict")


def _no_splits(name: str, prefix: str) -> GradattrError:
    return GradattrError(
        f"{name} has no splits or subsets. Drop {flag(prefix + 'split')} and {flag(prefix + 'subset')}."
    )


def _names(data: Any) -> list[str] | None:
    """The paths and hub names in `data`, or None if it holds the rows themselves."""
    if isinstance(data, (str, os.PathLike)):
        name = os.fspath(data)
        names = [name] if os.path.exists(name) else [part.strip() for part in name.split(",") if part.strip()]
        if not names:
            raise GradattrError("The data's name is empty. Give a file, a folder or a hub name.")
        return names
    if isinstance(data, (list, tuple)) and data and all(_looks_like_path(item) for item in data):
        return [os.fspath(item) for item in data]
    return None


def _looks_like_path(item: Any) -> bool:
    """A list of strings may be documents. One mistyped file name must not turn file names into documents."""
    if isinstance(item, os.PathLike):
        return True
    if not isinstance(item, str) or not item or len(item) > 4096 or "\n" in item:
        return False
    return kind_of(Path(item)) is not None or os.path.exists(item) or ("/" in item and " " not in item)


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not kind_of(Path(name)) and not os.path.isdir(name.split("/")[0])


def _files(name: str, path: Path) -> list[tuple[str, Path]]:
    if os.path.isfile(path):
        return [(name, path)]
    if os.path.isdir(path):
        inside = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()]
        visible = [file for file in inside if not any(part.startswith(".") for part in file.parts)]
        if others := [str(file) for file in visible if not _holds_rows(path / file)]:
            console.note(f"{name}: passed over files of other types: {format_list(others)}.")
        if files := [(os.path.join(name, file), path / file) for file in visible if _holds_rows(path / file)]:
            return files
        raise GradattrError(f"The folder {name} holds no data file ({', '.join(KINDS)}).")
    if os.path.exists(path):
        raise GradattrError(f"{name} is not a regular file, and data is read more than once. Save it to a file.")
    if matches := [match for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]:
        return [(match, Path(match)) for match in matches]
    near = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    hint = did_you_mean(path.name, near) or " Give a file, a folder, a pattern, or a hub name such as owner/name."
    raise GradattrError(console.printable(f"{name[:200]} does not exist.{hint}"))


def _holds_rows(path: Path) -> bool:
    markers = (path.with_name(marker) for marker in ("dataset_info.json", "dataset_dict.json"))
    return bool(kind_of(path)) and not (_BESIDE_SHARDS.fullmatch(path.name) and any(map(Path.exists, markers)))


def _is_dataset_folder(path: Path, options: RowOptions) -> bool:
    """Whether `datasets` must say which files in this folder are the rows."""
    try:
        if not path.is_dir():
            return False
        card = path / "README.md"
        has_card = card.is_file() and card.read_bytes().startswith(b"---")
    except OSError:
        return False
    return bool(_was_saved(path) or has_card or options.split or options.subset)


def _was_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def _dataset_source(name: str, local: str | None, options: RowOptions, prefix: str, revision: str | None) -> Source:
    """One split, read by `datasets`. `local` is its folder, or None on the hub."""
    import datasets

    place, explained = local or name, partial(_explained, local or name, prefix, revision)
    if local and _was_saved(Path(local)):
        with explained():
            loaded = datasets.load_from_disk(local)
        if options.subset or (options.split and not isinstance(loaded, Mapping)):
            key = "subset" if options.subset else "split"
            raise GradattrError(f"{local} was saved without {key}s. Drop {flag(prefix + key)}.")
        rows = _rows_of(loaded, place, options, prefix)
        return Source(name, local, partial(read_sequence, rows), batches=dataset_batches(rows))

    commit = None if local else _commit_of(name, revision)
    load = partial(datasets.load_dataset, place, options.subset, revision=commit or revision)
    if options.limit and (local or commit) and _ONE_SPLIT.fullmatch(options.split or "train"):
        with explained():
            splits = load(streaming=True)
            stream = _typed_like(_pick_split(splits, place, options, prefix), next(iter(splits.values())))

        def read() -> Iterator[RawRow]:
            with explained():
                yield from read_sequence(stream)

        def batches() -> Iterator[Any]:
            with explained():
                for table in stream.with_format("arrow").iter(1024):
                    yield from table.to_batches()

        return Source(name, local, read, revision=commit, batches=batches)

    with explained():
        rows = _rows_of(load(split=options.split), place, options, prefix)
    if not local and not commit:
        commit = _cached_commit(rows)
        if revision and not (commit or "").startswith(revision):
            raise GradattrError(
                f"The hub cannot be reached, and the cached copy of {name} is at commit {commit or 'unknown'}, which "
                f"is not known to be {revision}. Connect to the hub, or name a local copy of those rows."
            )
    return Source(name, local, partial(read_sequence, rows), revision=commit, batches=dataset_batches(rows))


def _commit_of(name: str, revision: str | None) -> str | None:
    """None if the hub does not say. Loading then takes a cached copy, or gives the cause."""
    import datasets
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        return None
    try:
        return HfApi(datasets.config.HF_ENDPOINT).dataset_info(name, revision=revision, timeout=100).sha
    except Exception:
        return None


def _cached_commit(rows: Any) -> str | None:
    """Offline, `datasets` takes its latest copy whatever the revision. That copy's folder is named by its commit."""
    folders = [Path(file["filename"]).parent.name for file in rows.cache_files]
    return folders[0] if folders and _COMMIT.fullmatch(folders[0]) else None


def _typed_like(stream: Any, first_split: Any) -> Any:
    """A download casts all rows to the types of the first table that it reads, and 1 may become 1.0. So must this."""
    import datasets

    if stream.features is not None:
        return stream
    table = next(first_split.with_format("arrow").iter(batch_size=1), None)
    return stream if table is None else stream.cast(datasets.Features.from_arrow_schema(table.schema))


def _rows_of(loaded: Any, name: str, options: RowOptions, prefix: str) -> Any:
    return (_pick_split(loaded, name, options, prefix) if isinstance(loaded, Mapping) else loaded).with_format(None)


@contextmanager
def _explained(name: str, prefix: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except GradattrError:
        raise
    # The library, its readers and the network raise many unrelated types.
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        flags = f"{flag(prefix + 'split')} and {flag(prefix + 'subset')}"
        if Path(name).is_dir():
            what = f"{name} cannot be loaded as a data set"
        elif revision:
            what = f"{name} cannot be loaded from the hub at revision {revision}"
            flags = f"{flag(prefix + 'data_revision')}, {flags}"
        else:
            what = f"{name} is no local file, nor could it be loaded from the hub"
        raise GradattrError(console.printable(f"{what}: {cause} (Check the name, {flags}.)")) from None


def _pick_split(splits: Mapping[str, Any], name: str, options: RowOptions, prefix: str) -> Any:
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        choice = f"Give {flag(prefix + 'split')} with one of: {', '.join(map(str, splits))}."
        raise GradattrError(console.printable(f"{name} has no split {split}. {choice}"))
    if options.split is None and len(splits) > 1:
        console.note(f"{name}: reading the split {split}; {flag(prefix + 'split')} picks another.")
    return splits[split]
