"""The building block of `Sketch`: a random map that adds the coordinates of a long axis into fewer buckets.

Several methods compute the same map, each where it is fastest. Shape suffixes: B rows, T tokens, L = B * T, E equal
parts of the axis, M a part's size, N the axis's size, W buckets.
"""

import os
import shutil
import sysconfig
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from projectors.randomness import random_integers, random_signs, stream_key

# Below this many numbers a block, calling a kernel costs more than running it.
_SMALL_BLOCK = 1024
_SCATTERED_NUMBERS = 1 << 22


class Fold:
    """Cuts an axis of `size` into blocks of `width`, rotates each by a random shift, and adds them up.

    Buckets fill evenly, and two coordinates share one with probability at most 1 / width, as under a random hash.
    But a block moves as a whole, which a CPU does several times faster than a scatter. `labels` seed the shifts, and
    with `signed`, each coordinate is first multiplied by a random sign.
    """

    def __init__(self, labels: tuple[int | str, ...], size: int, width: int, *, signed: bool) -> None:
        self.size, self.width = size, width
        self.shifts = random_integers(stream_key(*labels, "shifts"), -(-size // width), width)
        self.signs = random_signs(stream_key(*labels, "signs"), size) if signed else None
        if signed and size == width:
            self.shifts.zero_()  # a side that is kept whole needs its signs alone
        self._on_device: dict[torch.device, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, x: Tensor, axis: int = -1, dtype: torch.dtype = torch.float32) -> Tensor:
        """Fold `x` along `axis`, which is -1 or -2, into a new tensor. A GPU may round the sums to `dtype`."""
        if axis == -1 and x.dim() == 3 and _runs_in_triton(x):
            out = x.new_empty((*x.shape[:-1], self.width), dtype=dtype)
            self._fold_in_triton(x, out, accumulate=False)
            return out
        if self.size == self.width and self.signs is not None:
            return x * self.signs_along(axis, x.device)
        x = x.float() if x.element_size() < 4 else x
        if axis == -2 and x.is_cpu and x.is_contiguous() and self.signs is not None:
            members, starts, signs = self._embedding_bag_inputs
            folded = [
                embedding_bag(members, matrix, starts, mode="sum", per_sample_weights=signs.to(x.dtype))
                for matrix in x.flatten(0, -3)
            ]
            return torch.stack(folded).unflatten(0, x.shape[:-2])
        shape = list(x.shape)
        shape[axis] = 2 * self.width
        return wrapped(self.add(x.new_zeros(shape), x, axis), axis)

    def add(self, out: Tensor, x: Tensor, axis: int = -1) -> Tensor:
        """Add the fold of `x` to `out`, and return `out`.

        `out` has twice the width along `axis`, so that a shifted block fits without wrapping. `wrapped` finishes
        it.
        """
        if axis == -1 and x.dim() == 2 and _runs_in_triton(x):
            self._fold_in_triton(x[None], out[None, :, : self.width], accumulate=True)
            return out
        if x.device.type != "cpu" or x.numel() < _SMALL_BLOCK * len(self.shifts):
            return self._add_by_gather(out, x.to(out.dtype), axis)
        return self._add_by_blocks(out, x, axis)

    def fold_parts(self, x_BTM: Tensor, parts_BT: Tensor) -> Tensor:
        """Fold vectors that hold `x_BTM` in part number `parts_BT` of the axis, and zeros in its other parts."""
        width, device = x_BTM.shape[-1], x_BTM.device
        buckets_EM = self.bucket(torch.arange(self.size, device=device)).view(-1, width)
        signs_EM = self.signs_along(-1, device).view(-1, width)
        folded_LW = torch.zeros(parts_BT.numel(), self.width, dtype=torch.float32, device=device)
        step = max(1, _SCATTERED_NUMBERS // width)
        pieces = (whole.split(step) for whole in (folded_LW, x_BTM.flatten(0, 1), parts_BT.flatten()))
        for out_LW, x_LM, parts_L in zip(*pieces, strict=True):
            out_LW.scatter_add_(1, buckets_EM[parts_L], signs_EM[parts_L].mul_(x_LM))
        return folded_LW.unflatten(0, parts_BT.shape)

    def bucket(self, coordinates: Tensor) -> Tensor:
        """Return the bucket that each coordinate is added to."""
        shifts, _ = self._shifts_and_signs(coordinates.device)
        return (coordinates + shifts[coordinates // self.width]) % self.width

    def signs_along(self, axis: int, device: torch.device) -> Tensor:
        """Return the signs, shaped to broadcast along `axis`."""
        _, signs = self._shifts_and_signs(device)
        assert signs is not None
        return signs if axis == -1 else signs[:, None]

    def _shifts_and_signs(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        if device not in self._on_device:
            self._on_device[device] = self.shifts.to(device), None if self.signs is None else self.signs.to(device)
        return self._on_device[device]

    @cached_property
    def _embedding_bag_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The coordinates sorted by bucket, each bucket's start, and their signs, as `embedding_bag` takes them."""
        assert self.signs is not None
        buckets, members = self.bucket(torch.arange(self.size)).sort(stable=True)
        return members, torch.searchsorted(buckets, torch.arange(self.width)), self.signs[members]

    @cached_property
    def _blocks(self) -> list[tuple[int, int, Tensor | None]]:
        """Each block's shift, length and signs."""
        blocks = []
        for shift, start in zip(self.shifts.tolist(), range(0, self.size, self.width), strict=True):
            signs = None if self.signs is None else self.signs[start : start + self.width]
            blocks.append((shift, min(self.width, self.size - start), signs))
        return blocks

    def _fold_in_triton(self, x_BTN: Tensor, out_BTW: Tensor, *, accumulate: bool) -> None:
        from projectors.triton_fold import fold

        fold(x_BTN, out_BTW, *self._shifts_and_signs(x_BTN.device), accumulate=accumulate)

    def _add_by_blocks(self, out: Tensor, x: Tensor, axis: int) -> Tensor:
        for (shift, length, signs), block in zip(self._blocks, x.split(self.width, axis), strict=True):
            if signs is None:
                out.narrow(axis, shift, length).add_(block)
            else:
                out.narrow(axis, shift, length).addcmul_(block, signs if axis == -1 else signs[:, None])
        return out

    def _add_by_gather(self, out: Tensor, x: Tensor, axis: int) -> Tensor:
        """Compute the sum in a few kernels, without the atomic adds that would make a GPU's result vary."""
        shifts, signs = self._shifts_and_signs(x.device)
        blocks = len(shifts)
        along_last = x.transpose(axis, -1) if signs is None else x.transpose(axis, -1) * signs
        padded = pad(along_last, (0, blocks * self.width - self.size)).unflatten(-1, (blocks, self.width))
        sources = (torch.arange(self.width, device=x.device) - shifts[:, None]) % self.width
        out.narrow(axis, 0, self.width).add_(
            padded.gather(-1, sources.expand(padded.shape)).sum(-2).transpose(axis, -1)
        )
        return out


def _runs_in_triton(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64 and x.numel() > 0 and _has_triton(x.device)


@cache
def _has_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds, but needs a C compiler and Python's headers, which slim images lack."""
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    is_supported = torch.cuda.get_device_capability(device) >= (8, 0)
    return has_compiler and has_headers and is_supported and find_spec("triton") is not None


def wrapped(out: Tensor, axis: int = -1) -> Tensor:
    """Add up the two halves of a tensor that `Fold.add` has filled, which gives the buckets."""
    return torch.add(*out.chunk(2, axis))
