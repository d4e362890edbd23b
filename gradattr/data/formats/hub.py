"""Loads a data set through the `datasets` library, from the hub or from a local folder."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.config.declare import flag
from gradattr.data.formats.python_objects import dataset_batches, read_sequence
from gradattr.data.formats.source import Source
from gradattr.data.formats.text_files import RawRow
from gradattr.errors import GradattrError
from gradattr.utils import console

_COMMIT = re.compile(r"[0-9a-f]{40}")
# A stream cannot give train[:10%], train+test or all.
_ONE_SPLIT = re.compile(r"(?!all$)[\w.]+")


def is_dataset_folder(path: Path, options: RowOptions) -> bool:
    """Return whether `path` is a folder that `datasets` must load, as opposed to a plain folder of data files."""
    try:
        if not path.is_dir():
            return False
        card = path / "README.md"
        has_card = card.is_file() and card.read_bytes().startswith(b"---")
    except OSError:
        return False
    return bool(_is_save_to_disk_folder(path) or has_card or options.split or options.subset)


def _is_save_to_disk_folder(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def load_dataset_source(name: str, local: str | None, options: RowOptions, prefix: str, revision: str | None) -> Source:
    """Load one split. `local` is the data set's folder, or None if it is on the hub. --limit streams it."""
    import datasets

    location, wrap_errors = local or name, partial(_wrap_load_errors, local or name, prefix, revision)
    if local and _is_save_to_disk_folder(Path(local)):
        with wrap_errors():
            loaded = datasets.load_from_disk(local)
        if options.subset or (options.split and not isinstance(loaded, Mapping)):
            key = "subset" if options.subset else "split"
            raise GradattrError(f"{local} was saved without {key}s. Drop {flag(prefix + key)}.")
        rows = _select_rows(loaded, location, options, prefix)
        return Source(name, local, partial(read_sequence, rows), batches=dataset_batches(rows))

    commit = None if local else _resolve_commit(name, revision)
    load = partial(datasets.load_dataset, location, options.subset, revision=commit or revision)
    if options.limit and (local or commit) and _ONE_SPLIT.fullmatch(options.split or "train"):
        with wrap_errors():
            splits = load(streaming=True)
            stream = _cast_like_download(pick_split(splits, location, options, prefix), next(iter(splits.values())))

        def read() -> Iterator[RawRow]:
            with wrap_errors():
                yield from read_sequence(stream)

        def batches() -> Iterator[Any]:
            with wrap_errors():
                for table in stream.with_format("arrow").iter(1024):
                    yield from table.to_batches()

        return Source(name, local, read, revision=commit, batches=batches)

    with wrap_errors():
        rows = _select_rows(load(split=options.split), location, options, prefix)
    if not local and not commit:
        commit = _cached_commit(rows)
        if revision and not (commit or "").startswith(revision):
            raise GradattrError(
                f"The hub cannot be reached, and the cached copy of {name} is at commit {commit or 'unknown'}, which "
                f"is not known to be {revision}. Connect to the hub, or name a local copy of those rows."
            )
    return Source(name, local, partial(read_sequence, rows), revision=commit, batches=dataset_batches(rows))


def _resolve_commit(name: str, revision: str | None) -> str | None:
    """Return the commit of a revision, or None if the hub does not answer. Loading then uses the cache or fails."""
    import datasets
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        return None
    try:
        return HfApi(datasets.config.HF_ENDPOINT).dataset_info(name, revision=revision, timeout=100).sha
    except Exception:
        return None


def _cached_commit(rows: Any) -> str | None:
    """Return the commit of a cached copy, from its folder's name. Offline, `datasets` ignores the revision."""
    folders = [Path(file["filename"]).parent.name for file in rows.cache_files]
    return folders[0] if folders and _COMMIT.fullmatch(folders[0]) else None


def _cast_like_download(stream: Any, first_split: Any) -> Any:
    """Give a stream the types that a download would have: those of the first table, so that 1 may become 1.0."""
    import datasets

    if stream.features is not None:
        return stream
    table = next(first_split.with_format("arrow").iter(batch_size=1), None)
    return stream if table is None else stream.cast(datasets.Features.from_arrow_schema(table.schema))


def _select_rows(loaded: Any, name: str, options: RowOptions, prefix: str) -> Any:
    return (pick_split(loaded, name, options, prefix) if isinstance(loaded, Mapping) else loaded).with_format(None)


@contextmanager
def _wrap_load_errors(name: str, prefix: str, revision: str | None) -> Iterator[None]:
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
            what = f"{name} is not a local file, and could not be loaded from the hub"
        raise GradattrError(console.printable(f"{what}: {cause} (Check the name, {flags}.)")) from None


def pick_split(splits: Mapping[str, Any], name: str, options: RowOptions, prefix: str) -> Any:
    """Return the split that --split names, or else the only split, or else "train"."""
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        choice = f"Give {flag(prefix + 'split')} with one of: {', '.join(map(str, splits))}."
        raise GradattrError(console.printable(f"{name} has no split {split}. {choice}"))
    if options.split is None and len(splits) > 1:
        console.note(f"{name}: reading the split {split}; {flag(prefix + 'split')} picks another.")
    return splits[split]
