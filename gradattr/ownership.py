"""What the running command reads, and so may neither replace nor delete. verbs/inputs.py finds it for each verb."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from gradattr.errors import GradattrError

_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())


@contextmanager
def protecting(paths: Iterable[str | Path]) -> Iterator[None]:
    """These files and folders are inputs, as are those of a command that runs this one as a step."""
    token = _inputs.set((*_inputs.get(), *(Path(path).absolute() for path in paths if os.path.exists(path))))
    try:
        yield
    finally:
        _inputs.reset(token)


def is_input(path: Path, *, ours: bool = True) -> bool:
    """Whether the path is an input or, if a folder, holds one. Files are compared by inode, so spelling is no matter.

    All that lies in an input folder, such as a model's, is an input too, unless it is `ours`: an earlier result.
    """
    if not os.path.exists(path) or not (inputs := _inputs.get()):
        return False
    wanted = {_inode(inner) for inner in _tree(path)} - {None}
    return any(_inode(inner) in wanted for item in inputs for inner in ([item] if ours else _tree(item)))


def refuse_input(path: Path, *, ours: bool = True) -> None:
    if is_input(path, ours=ours):
        raise GradattrError(f"{path} {'holds' if path.is_dir() else 'is also'} an input. Choose another --out.")


def not_ours(path: Path) -> GradattrError:
    return GradattrError(
        f"{path} was edited or was not written by gradattr, so it is left alone, even with --overwrite. "
        "Move it away, or choose another --out."
    )


def _tree(path: Path) -> Iterator[Path]:
    yield path
    for folder, folders, files in os.walk(path):
        yield from (Path(folder, name) for name in (*folders, *files))


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
