"""Options of `gradattr export`."""

from dataclasses import dataclass

from gradattr.errors import GradattrError
from gradattr.options.declare import option


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a store as one float32 [rows, dimensions] file for numpy.load, with its record beside it."""

    out: str = option(None, "The .npy file to write. Required.")
    proj_dim: int | None = option(None, "Dimension to write (default: the store's first).", minimum=1)
    overwrite: bool = option(False, "Let --out replace a file that holds something else.")

    def __post_init__(self) -> None:
        if self.out is None:
            raise GradattrError("--out is missing. Name the file to write, such as --out train.npy.")
        if not self.out.lower().endswith(".npy"):
            raise GradattrError(f"--out must end in .npy, and {self.out} does not.")
