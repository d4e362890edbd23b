"""The step that the sketch is made of: adding a long axis into fewer buckets."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from projectors.randomness import random_integers, random_signs, stream_key

# Below this many numbers a block, calling a kernel costs more than running it.
_SMALL_BLOCK = 1024


class Fold:
    """Cuts an axis of `size` into blocks of `width`, rotates each by a random shift, and adds them up.

    Buckets fill evenly, and two coordinates meet with probability at most 1 / width, as under a random hash.
    Yet a block moves in two contiguous runs, which a CPU does several times faster than a scatter.
    """

    def __init__(self, labels: tuple[int | str, ...], size: int, width: int, *, signed: bool) -> None:
        self.size, self.width = size, width
        self.shifts = random_integers(stream_key(*labels, "shifts"), -(-size // width), width)
        self.signs = random_signs(stream_key(*labels, "signs"), size) if signed else None
        if signed and size == width:
            self.shifts.zero_()  # a side that is kept whole needs its signs alone
        self._on_device: dict[torch.device, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, x: Tensor, axis: int = -1) -> Tensor:
        """A new tensor, folded along `axis`, which is -1 or -2."""
        if self.size == self.width and self.signs is not None:
            return x * self.signs_along(axis, x.device)
        shape = list(x.shape)
        shape[axis] = self.width
        return self.add(x.new_zeros(shape), x, axis)

    def add(self, out: Tensor, x: Tensor, axis: int = -1) -> Tensor:
        if x.device.type != "cpu" or x.numel() < _SMALL_BLOCK * len(self.shifts):
            return self._add_by_gather(out, x, axis)
        return self._add_by_runs(out, x, axis)

    def bucket(self, coordinates: Tensor) -> Tensor:
        shifts, _ = self._placed(coordinates.device)
        return (coordinates + shifts[coordinates // self.width]) % self.width

    def signs_along(self, axis: int, device: torch.device) -> Tensor:
        _, signs = self._placed(device)
        assert signs is not None
        return signs if axis == -1 else signs[:, None]

    def _placed(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        if device not in self._on_device:
            self._on_device[device] = self.shifts.to(device), None if self.signs is None else self.signs.to(device)
        return self._on_device[device]

    @cached_property
    def _runs(self) -> tuple[list[int], list[int]]:
        """First bucket and length of each contiguous run, in the order of the axis."""
        runs = []
        for block, shift in enumerate(self.shifts.tolist()):
            length = min(self.width, self.size - block * self.width)
            before_wrap = min(length, self.width - shift)
            runs += [(shift, before_wrap)] + [(0, length - before_wrap)] * (length > before_wrap)
        return [start for start, _ in runs], [length for _, length in runs]

    def _add_by_runs(self, out: Tensor, x: Tensor, axis: int) -> Tensor:
        starts, lengths = self._runs
        runs = zip(starts, lengths, x.split_with_sizes(lengths, axis), strict=True)
        if self.signs is None:
            for start, length, run in runs:
                out.narrow(axis, start, length).add_(run)
        else:
            signs = self.signs_along(axis, x.device).split_with_sizes(lengths)
            for (start, length, run), sign in zip(runs, signs, strict=True):
                out.narrow(axis, start, length).addcmul_(run, sign)
        return out

    def _add_by_gather(self, out: Tensor, x: Tensor, axis: int) -> Tensor:
        """The same sum in a handful of kernels, without the atomic adds that would make a GPU's result vary."""
        shifts, signs = self._placed(x.device)
        blocks = len(shifts)
        along_last = x.transpose(axis, -1) if signs is None else x.transpose(axis, -1) * signs
        padded = pad(along_last, (0, blocks * self.width - self.size)).unflatten(-1, (blocks, self.width))
        sources = (torch.arange(self.width, device=x.device) - shifts[:, None]) % self.width
        return out.add_(padded.gather(-1, sources.expand(padded.shape)).sum(-2).transpose(axis, -1))
