"""The `influence` and `self-influence` metrics for stored gradients, computed in float64.

Let X hold the n training rows, each with k dimensions. The influence of a row x on a target q is x (F + l I)^-1 q,
where F = X'X / n is the Fisher matrix and l = damping * trace(F) / k. With fewer rows than dimensions, the identity X
(F + l I)^-1 = (XX' / n + l I)^-1 X lets us factorize the smaller matrix instead. The Cholesky factor is cached in a
file next to the training rows.

Self-influence leaves the row out of F, because a row that stays in F is mostly explained by itself. It is x (F - x'x /
n + l I)^-1 x, which equals h / (1 - h / n) for h = x (F + l I)^-1 x.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from scipy.linalg import blas, lapack

from gradattr.attribution.from_stores.similarity import (
    Multiply,
    TargetGradients,
    as_float64,
    cpu_products,
    target_blocks,
)
from gradattr.errors import GradattrError
from gradattr.store.number_formats import RowBlock
from gradattr.store.reader import Store, is_on_disk, read_block, shard_rows_of
from gradattr.store.serialization import TensorFile, bytes_of, write_tensors
from gradattr.store.shard import spans
from gradattr.store.shard_folder import is_store_file
from gradattr.utils.console import Progress, format_bytes, note, progress
from gradattr.utils.files import atomic_write, remove_temporary_files


def prepare_influence(
    targets: Sequence[TargetGradients], train: Store, dim: int, damping: float, multiply: Multiply
) -> Callable[[int, RowBlock], np.ndarray]:
    """Return a function that scores a block of training rows, given its first row's number and the block.

    With no `targets`, the function gives self-influence.
    """
    factor = _Cholesky(train, dim, damping, multiply)
    if not targets:
        scores = _self_influence(factor, train, dim)[:, None]
    elif factor.by_rows:
        products = [
            np.hstack([multiply(rows, as_float64(block)) for block in target_blocks(targets)])
            for _, rows in _float64_blocks(train, dim, "Scoring")
        ]
        scores = factor.solve(np.vstack(products))
    else:
        solved = np.vstack([factor.solve(as_float64(block).T).T for block in target_blocks(targets)])
        return lambda _, block: multiply(as_float64(block), solved)
    return lambda start, block: scores[start : start + len(block.norms)]


class _Cholesky:
    """The Cholesky factor L of the damped Gram matrix: L L' = G + l I.

    G is X'X / n, or XX' / n if that is smaller (`by_rows`). `packed` holds L on and below its diagonal and G above it,
    so a cached factor can be recomputed for another damping without reading the rows again.
    """

    def __init__(self, store: Store, dim: int, damping: float, multiply: Multiply) -> None:
        self.by_rows, self._damping, self._dim = len(store) < dim, damping, dim
        _check_memory(store, min(len(store), dim))
        path = _cache_path(store, dim)
        rows_digest = _rows_digest(store, dim) if path else ""
        cached = _read_cache(path, rows_digest) if path else None
        if cached:
            cached_damping, self.packed, self._diagonal = cached
            if cached_damping == damping:
                return
            _mirror_upper_triangle(self.packed)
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
            _write_cache(path, {"rows": rows_digest, "damping": damping}, self.packed, self._diagonal)

    @property
    def ridge(self) -> float:
        """The damping term l, in the units of G."""
        return float(self._damping * self._diagonal.sum() / self._dim)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """Return (G + l I)^-1 @ columns."""
        return lapack.dpotrs(self.packed, columns, lower=True)[0]

    def solve_lower(self, columns: np.ndarray) -> np.ndarray:
        """Return L^-1 @ columns."""
        return blas.dtrsm(1.0, self.packed, columns, lower=True)

    def gram_column(self, index: int) -> np.ndarray:
        """Return one column of G."""
        return np.concatenate(
            [self.packed[:index, index], self._diagonal[index : index + 1], self.packed[index, index + 1 :]]
        )


def _self_influence(factor: _Cholesky, train: Store, dim: int) -> np.ndarray:
    """Return each training row's influence on itself, with that row left out of the Fisher matrix."""
    count, scores = len(train), []
    if not factor.by_rows:
        for _, rows in _float64_blocks(train, dim, "Scoring"):
            leverage = np.square(factor.solve_lower(rows.T)).sum(axis=0) / count
            scores.append(count * leverage / np.maximum(1 - leverage, np.finfo(float).eps))
        return np.concatenate(scores)
    for start, stop in spans(count, 2 * count):
        inverse = factor.solve(np.eye(count, stop - start, -start, order="F"))
        gram = np.stack([factor.gram_column(index) for index in range(start, stop)]).T
        leverage = np.einsum("ij,ij->j", inverse, gram)
        # The divisor equals 1 - leverage, which would lose most of its digits if it were computed that way.
        scores.append(count * leverage / (factor.ridge * inverse[start:stop].diagonal()))
    return np.concatenate(scores)


def _float64_blocks(store: Store, dim: int, description: str) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a store's row ranges and their rows, with a progress bar."""
    bar: Progress[None] = progress(description, total=len(store))
    with bar:
        for start, stop in spans(len(store), dim):
            yield slice(start, stop), as_float64(read_block(store, dim, start, stop))
            bar.update(stop - start)


def gram_matrix(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    """Return the smaller of XX' and X'X, where X holds the store's rows."""
    if len(store) < dim:
        return _row_products(store, dim, multiply)
    return _column_products(store, dim, multiply)


def _column_products(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    """Return X'X."""
    gram = np.zeros((dim, dim), order="F")
    for _, rows in _float64_blocks(store, dim, "Factorizing"):
        if multiply is cpu_products:
            gram = blas.dsyrk(1.0, rows.T, 1.0, gram, overwrite_c=True)  # half the work, and no second matrix
        else:
            gram += multiply(rows.T, rows.T).T
    return _mirror_upper_triangle(gram)


def _row_products(store: Store, dim: int, multiply: Multiply) -> np.ndarray:
    """Return XX'."""
    gram = np.zeros((len(store), len(store)), order="F")
    for columns, rows in _float64_blocks(store, dim, "Factorizing"):
        gram[columns, columns] = multiply(rows, rows)
        for start, stop in spans(columns.start, dim):
            gram[start:stop, columns] = multiply(as_float64(read_block(store, dim, start, stop)), rows)
    return _mirror_upper_triangle(gram)


def _mirror_upper_triangle(matrix: np.ndarray) -> np.ndarray:
    """Copy what lies above the diagonal to below it, in place."""
    for index in range(len(matrix)):
        matrix[index + 1 :, index] = matrix[index, index + 1 :]
    return matrix


def _check_memory(store: Store, size: int) -> None:
    needed, total = 8 * size * size, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > 0.8 * total:
        raise GradattrError(
            f"Influence on {store.path} needs a matrix of {size:,} x {size:,}, which takes {format_bytes(needed)} of "
            f"this machine's {format_bytes(total)}. Use a smaller --proj-dim, or --metric cosine."
        )


def _cache_path(store: Store, dim: int) -> Path | None:
    if not is_on_disk(store):
        return None
    if store.path.is_dir():
        rows = shard_rows_of(store)
        return store.path / f"influence-{dim}-{rows.checkpoint if rows else 0}.safetensors"
    return store.path.with_name(store.path.name + ".influence")


def _rows_digest(store: Store, dim: int) -> str:
    """Return a hash of the store's vectors, which tells whether a cached factor still belongs to them."""
    digest = xxhash.xxh3_128(f"{len(store)} {dim}".encode())
    if rows := shard_rows_of(store):  # enough, because every read checks the vectors against these
        digest.update(bytes_of(rows.column(f"checksum.{dim}")))
        digest.update(bytes_of(rows.column(f"scale.{dim}")))
    else:
        for start, stop in spans(len(store), dim):
            block = read_block(store, dim, start, stop)
            digest.update(bytes_of(block.values))
            digest.update(bytes_of(block.scales))
    return digest.hexdigest()


def _read_cache(path: Path, rows_digest: str) -> tuple[float, np.ndarray, np.ndarray] | None:
    """Return the cached damping, packed factor and diagonal of G, or None if the cache is missing or stale."""
    with suppress(OSError, GradattrError):
        file = TensorFile(path, "influence")
        if file.content["rows"] == rows_digest:
            return file.content["damping"], file.read("packed").T, file.read("diagonal")
    return None


def _write_cache(path: Path, content: dict, packed: np.ndarray, diagonal: np.ndarray) -> None:
    """Cache the factor. Failing to do so only makes the next run slower, so it is not an error."""
    try:
        if os.path.lexists(path) and not is_store_file(path):
            note(f"{path} is damaged or is not gradattr's, so the factorization is not cached. Remove that file.")
            return
        remove_temporary_files(path.parent)
        with atomic_write(path) as file:
            write_tensors(file, "influence", content, {"packed": packed.T, "diagonal": diagonal})
    except OSError as error:
        note(f"The factorization cannot be cached in {path} ({error.strerror}), so the next run will compute it again.")
