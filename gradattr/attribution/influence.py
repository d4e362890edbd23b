"""Influence: x (F + l I)^-1 q, with F = X'X / n and l = damping * trace(F) / k, in float64 throughout.

With fewer rows than dimensions, X (F + l I)^-1 = (XX' / n + l I)^-1 X, which needs only the smaller matrix.
Its Cholesky factor is kept in a file beside the training rows.

Self-influence leaves the row out of F: x (F - x'x / n + l I)^-1 x, which is h / (1 - h / n) for h = x (F + l I)^-1 x.
A row that stays in F is mostly explained by itself, so with few rows every h is close to n.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from scipy.linalg import blas, lapack
from tqdm import tqdm

from gradattr.attribution.metrics import Multiply, TargetSet, as_float64, cpu_products
from gradattr.errors import GradattrError
from gradattr.store import Store
from gradattr.store.directory import is_our_file
from gradattr.store.formats import RowBlock
from gradattr.store.reader import is_on_disk, read_block, shard_rows_of
from gradattr.store.serialization import TensorFile, bytes_of, write_tensors
from gradattr.store.shard import spans
from gradattr.utils.console import format_bytes, note
from gradattr.utils.files import atomic_write, remove_temporary_files


def influence_on(
    targets: Sequence[TargetSet], train: Store, dim: int, damping: float, multiply: Multiply
) -> Callable[[int, RowBlock], np.ndarray]:
    """Gives what scores the training rows from a start on. With no targets, each row meets itself."""
    factor = _Cholesky(train, dim, damping, multiply)
    if not targets:
        scores = _self_influence(factor, train, dim)[:, None]
    elif factor.by_rows:
        products = [
            np.hstack([multiply(rows, as_float64(block)) for item in targets for block in item.blocks()])
            for _, rows in _float64_blocks(train, dim, "scoring")
        ]
        scores = factor.solve(np.vstack(products))
    else:
        solved = np.vstack([factor.solve(as_float64(block).T).T for item in targets for block in item.blocks()])
        return lambda _, block: multiply(as_float64(block), solved)
    return lambda start, block: scores[start : start + len(block.norms)]


class _Cholesky:
    """L, with L L' = G + l I. G is X'X / n, or XX' / n when `by_rows`, since that is then smaller.

    `packed` has L on and below its diagonal and G above it, so another damping needs no pass over the rows.
    """

    def __init__(self, store: Store, dim: int, damping: float, multiply: Multiply) -> None:
        self.by_rows, self._damping, self._dim = len(store) < dim, damping, dim
        _require_memory(store, min(len(store), dim))
        path = _cache_path(store, dim)
        content = _content_digest(store, dim) if path else ""
        if cached := path and _read_cache(path, content):
            cached_damping, self.packed, self._diagonal = cached
            if cached_damping == damping:
                return
            _mirror(self.packed)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                self.packed = gram_matrix(store, dim, multiply)
            self.packed /= len(store)
            self._diagonal = self.packed.diagonal().copy()
        trace = self._diagonal.sum()
        if not 1e-250 < trace < 1e250:
            cause = "is all zeros or nearly so" if trace < 1 else "holds numbers too large to square"
            raise GradattrError(f"{store.path} {cause}, so influence is undefined. Check how it was collected.")
        np.fill_diagonal(self.packed, self._diagonal + self.ridge)
        self.packed, failed = lapack.dpotrf(self.packed, lower=True, clean=False, overwrite_a=True)
        if failed:
            raise GradattrError(f"--damping {damping:g} is too small for the rows of {store.path}. Raise it.")
        if path:
            _write_cache(path, {"rows": content, "damping": damping}, self.packed, self._diagonal)

    @property
    def ridge(self) -> float:
        """l, the damping in the units of G."""
        return float(self._damping * self._diagonal.sum() / self._dim)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """(G + l I)^-1 times these."""
        return lapack.dpotrs(self.packed, columns, lower=True)[0]

    def half_solve(self, columns: np.ndarray) -> np.ndarray:
        """L^-1 times these."""
        return blas.dtrsm(1.0, self.packed, columns, lower=True)

    def gram_column(self, at: int) -> np.ndarray:
        return np.concatenate([self.packed[:at, at], self._diagonal[at : at + 1], self.packed[at, at + 1 :]])


def _self_influence(factor: _Cholesky, train: Store, dim: int) -> np.ndarray:
    count, scores = len(train), []
    if not factor.by_rows:
        for _, rows in _float64_blocks(train, dim, "scoring"):
            leverage = np.square(factor.half_solve(rows.T)).sum(axis=0) / count
            scores.append(count * leverage / np.maximum(1 - leverage, np.finfo(float).eps))
        return np.concatenate(scores)
    for start, stop in spans(count, 2 * count):
        inverse = factor.solve(np.eye(count, stop - start, -start, order="F"))
        gram = np.stack([factor.gram_column(at) for at in range(start, stop)]).T
        leverage = np.einsum("ij,ij->j", inverse, gram)
        # The divisor equals 1 - leverage, which would lose most of its digits if it were computed that way.
        scores.append(count * leverage / (factor.ridge * inverse[start:stop].diagonal()))
    return np.concatenate(scores)


def _float64_blocks(store: Store, dim: int, what: str) -> Iterator[tuple[slice, np.ndarray]]:
    with tqdm(total=len(store), desc=what, unit="row", delay=2, leave=False, disable=None) as progress:
        for start, stop in spans(len(store), dim):
            yield slice(start, stop), as_float64(read_block(store, dim, start, stop))
            progress.update(stop - start)


def gram_matrix(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    """Return the smaller of XX' and X'X, where X holds the store's rows."""
    if len(store) < dim:
        return _row_products(store, dim, multiply)
    return _column_products(store, dim, multiply)


def _column_products(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    gram = np.zeros((dim, dim), order="F")
    for _, rows in _float64_blocks(store, dim, "factorising"):
        if multiply is cpu_products:
            gram = blas.dsyrk(1.0, rows.T, 1.0, gram, overwrite_c=True)  # half the work, and no second matrix
        else:
            gram += multiply(rows.T, rows.T).T
    return _mirror(gram)


def _row_products(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    gram = np.zeros((len(store), len(store)), order="F")
    for columns, later in _float64_blocks(store, dim, "factorising"):
        gram[columns, columns] = multiply(later, later)
        for start, stop in spans(columns.start, dim):
            gram[start:stop, columns] = multiply(as_float64(read_block(store, dim, start, stop)), later)
    return _mirror(gram)


def _mirror(matrix: np.ndarray) -> np.ndarray:
    """Copy what lies above the diagonal to below it, in place."""
    for at in range(len(matrix)):
        matrix[at + 1 :, at] = matrix[at, at + 1 :]
    return matrix


def _require_memory(store: Store, side: int) -> None:
    needed, total = 8 * side * side, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > 0.8 * total:
        raise GradattrError(
            f"Influence on {store.path} needs a matrix of {side:,} x {side:,}, which takes {format_bytes(needed)} of "
            f"this machine's {format_bytes(total)}. Use a smaller --proj-dim, or --metric cosine."
        )


def _cache_path(store: Store, dim: int) -> Path | None:
    if not is_on_disk(store):
        return None
    if store.path.is_dir():
        rows = shard_rows_of(store)
        return store.path / f"influence-{dim}-{rows.checkpoint if rows else 0}.safetensors"
    return store.path.with_name(store.path.name + ".influence")


def _content_digest(store: Store, dim: int) -> str:
    digest = xxhash.xxh3_128(f"{len(store)} {dim}".encode())
    if rows := shard_rows_of(store):  # the vectors are checked against these whenever they are read
        digest.update(bytes_of(rows.column(f"checksum.{dim}")))
        digest.update(bytes_of(rows.column(f"scale.{dim}")))
    else:
        for start, stop in spans(len(store), dim):
            block = read_block(store, dim, start, stop)
            digest.update(bytes_of(block.values))
            digest.update(bytes_of(block.scales))
    return digest.hexdigest()


def _read_cache(path: Path, content: str) -> tuple[float, np.ndarray, np.ndarray] | None:
    with suppress(OSError, GradattrError):
        file = TensorFile(path, "influence")
        if file.content["rows"] == content:
            return file.content["damping"], file.read("packed").T, file.read("diagonal")
    return None


def _write_cache(path: Path, content: dict, packed: np.ndarray, diagonal: np.ndarray) -> None:
    try:
        if os.path.lexists(path) and not is_our_file(path):
            note(f"{path} is damaged or is not gradattr's, so the factorisation is not kept. Remove that file.")
            return
        remove_temporary_files(path.parent)
        with atomic_write(path) as file:
            write_tensors(file, "influence", content, {"packed": packed.T, "diagonal": diagonal})
    except OSError as error:
        note(f"The factorisation cannot be kept in {path} ({error.strerror}), so the next run will compute it again.")
