"""One split of a hub data set, of a local copy of one, or of a folder saved by `datasets`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradattr import console
from gradattr.errors import GradattrError
from gradattr.options.data import RowOptions
from gradattr.options.declare import flag


def is_dataset_folder(path: Path, options: RowOptions) -> bool:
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


def load_split(name: str, options: RowOptions, prefix: str) -> Any:
    import datasets

    saved = _was_saved(Path(name))
    try:
        if saved:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, options.subset, split=options.split)
    # The library, its readers and the network raise many unrelated types.
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        flags = f"{flag(prefix + 'split')} and {flag(prefix + 'subset')}"
        what = (
            f"{name} cannot be loaded as a data set"
            if Path(name).is_dir()
            else f"{name} is no local file, nor could it be loaded from the hub"
        )
        raise GradattrError(console.printable(f"{what}: {cause} (Check the name, {flags}.)")) from None
    if saved and (options.subset or (options.split and not isinstance(loaded, Mapping))):
        key = "subset" if options.subset else "split"
        raise GradattrError(f"{name} was saved without {key}s. Drop {flag(prefix + key)}.")
    return (pick_split(loaded, name, options, prefix) if isinstance(loaded, Mapping) else loaded).with_format(None)


def pick_split(splits: Mapping[str, Any], name: str, options: RowOptions, prefix: str) -> Any:
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        choice = f"Give {flag(prefix + 'split')} with one of: {', '.join(map(str, splits))}."
        raise GradattrError(console.printable(f"{name} has no split {split}. {choice}"))
    if options.split is None and len(splits) > 1:
        console.note(f"{name}: reading the split {split}; {flag(prefix + 'split')} picks another.")
    return splits[split]
