"""Features that LESS and TRAK saved, read where they lie."""

import glob
import json
import os
import pickle
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradattr.console import note
from gradattr.errors import GradattrError
from gradattr.store.bare import BareRows

_LESS_WHOLE = "all_unormalized.pt"  # LESS's own spelling
_LESS_UNIT = "all_orig.pt"


class TensorRows(BareRows):
    """One tensor in a file of torch.save. The file is mapped, so it need not fit in memory."""

    def __init__(self, path: Path) -> None:
        import torch

        try:
            with open(path, "rb") as file:
                zipped = file.read(2) == b"PK"
            tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            raise GradattrError(
                f"{path} is damaged or holds pickled Python objects, which gradattr never loads. Save one tensor."
            ) from None
        except Exception:  # torch fails in many ways on a file that is not its own
            raise GradattrError(f"{path} is not a whole file of torch.save. Copy it again.") from None
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise GradattrError(f"{path} must hold one dense tensor of floats, [rows, dimensions].")
        super().__init__(np.broadcast_to(np.float32(0), tuple(tensor.shape)), str(path))
        self.on_disk = True
        self._tensor = tensor.detach().reshape(self.count, self.dim)

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = self._tensor[start:stop]
        return (rows if rows.element_size() == 8 else rows.float()).numpy()


def bare_file(path: Path) -> BareRows:
    if path.suffix.lower() == ".pt":
        return TensorRows(path)
    if path.suffix == ".mmap":
        _require_trak_finished(path)
    return BareRows(path, str(path))


def features_in(folder: Path) -> Path | None:
    """The file that a folder of LESS's stands for. None for a folder that is neither LESS's nor TRAK's."""
    if (folder / _LESS_WHOLE).is_file():
        return folder / _LESS_WHOLE
    if (folder / _LESS_UNIT).is_file():
        note(f"{folder} has only {_LESS_UNIT}, whose rows LESS scaled to length 1. Cosines are not affected.")
        return folder / _LESS_UNIT
    if any(re.fullmatch(r"(grads|reps)-[0-9]+\.pt", name) for name in os.listdir(folder)):
        raise GradattrError(f"{folder} is an unfinished run of LESS: it has no {_LESS_UNIT}. Let LESS finish it.")
    dims = sorted(path for path in folder.iterdir() if re.fullmatch("dim[0-9]+", path.name) and path.is_dir())
    if len(dims) > 1:
        raise GradattrError(f"{folder} holds several dimensions. Name one of them, such as {dims[0]}.")
    if saved := sorted([*folder.glob("*grads.mmap"), *folder.glob("*/*grads.mmap")]):
        raise GradattrError(f"{folder} holds both sides of a run of TRAK. Name one of its files, such as {saved[0]}.")
    return features_in(dims[0]) if dims else None


def numbered_paths(pattern: str | os.PathLike[str]) -> dict[int, Path]:
    """What a path with {} in it gives for each checkpoint number, in ascending order. Empty for any other path."""
    pattern = os.path.expanduser(pattern)
    if "{}" not in pattern or os.path.exists(pattern):
        return {}
    pattern = os.path.normpath(pattern)
    first, *rest = map(re.escape, pattern.split("{}"))
    shape = re.compile(first + "([0-9]+)" + r"(?:\1)".join(rest))
    found: dict[int, Path] = {}
    for path in glob.glob("*".join(map(glob.escape, pattern.split("{}")))):
        if (match := shape.fullmatch(path)) and found.setdefault(int(match[1]), Path(path)) != Path(path):
            raise GradattrError(f"{path} and {found[int(match[1])]} have the same number. Move one of them away.")
    if not found:
        raise GradattrError(f"Nothing matches {pattern} with a checkpoint's number in place of {{}}. Check the path.")
    return dict(sorted(found.items()))


def _require_trak_finished(path: Path) -> None:
    """TRAK makes its files at full size and full of zeros, so only its own marks tell whether they are done."""
    marks = path.with_name("_is_featurized.mmap")
    if path.name in ("grads.mmap", "features.mmap") and marks.is_file():
        done = BareRows(marks, str(marks))
        if missing := np.count_nonzero(done.block(0, done.count).values == 0):
            raise GradattrError(f"{path} is unfinished: TRAK has yet to featurize {missing:,} rows. Let it finish.")
    folder, finalized = path.absolute().parent, True
    with suppress(OSError, ValueError, LookupError, TypeError):
        finalized = json.loads(folder.with_name(f"id_{folder.name}.json").read_text())[folder.name]["is_finalized"]
    if path.name == "features.mmap" and not finalized:
        raise GradattrError(f"{path} is unfinished. Run TRAK's finalize_features, or name grads.mmap beside it.")
