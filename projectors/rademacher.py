"""The classical dense random projection, whose entries are +1 or -1, divided by the square root of its dimension.

The matrix is never stored: it is generated from the seed, a block at a time. Shape suffixes: B rows, P weights, K
outputs.
"""

import time
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding

from projectors.randomness import random_words, stream_key
from projectors.whole import Whole

_BUFFER_NUMBERS = 1 << 29
_MAX_ROWS = 512


def sign_block(key: int, first: int, count: int, dim: int, device: torch.device) -> Tensor:
    """Generate `count` rows of a parameter's matrix, starting at row `first`.

    Each row takes its signs from a whole number of 64-bit random words, lowest bit first.
    """
    words_per_row = -(-dim // 64)
    counters = torch.arange(first * words_per_row, (first + count) * words_per_row, device=device)
    octets = (random_words(key, counters)[:, None] >> torch.arange(0, 64, 8, device=device)) & 255
    return embedding(octets, _signs_of_octets(device)).view(count, -1)[:, :dim]


@cache
def _signs_of_octets(device: torch.device) -> Tensor:
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return (1 - 2 * bits).to(device, torch.float32)


class Rademacher(Whole):
    """A dense random projection. It buffers full gradients, so that many rows share each generated block.

    Args:
        shapes: The shape of each parameter, by name.
        dim: The number of outputs.
        seed: Selects the random matrix.
        block_size: How many rows of the matrix are generated at a time. It does not change the matrix.

    Example:
        >>> projector = Rademacher({"weight": (6, 4)}, dim=8, seed=0)
        >>> buffer = projector.zeros(2, "cpu")
        >>> projector.add_dense(buffer, "weight", torch.ones(2, 6, 4))
        >>> projector.finish(buffer).shape
        torch.Size([2, 8])
    """

    KIND = "rademacher"

    def __init__(self, shapes: Mapping[str, Sequence[int]], dim: int, seed: int, block_size: int = 512) -> None:
        super().__init__(shapes)
        self.dim, self._seed, self._block_size = dim, seed, block_size
        self.rows_to_share = max(1, min(_MAX_ROWS, _BUFFER_NUMBERS // self.buffer_width))

    def finish(self, buffer_BP: Tensor) -> Tensor:
        """Project the buffered gradients, and return [rows, dim] vectors."""
        out_BK = buffer_BP.new_zeros(len(buffer_BP), self.dim)
        for name, span in self._spans.items():
            self._multiply(out_BK, stream_key(self._seed, self.dim, name, "rademacher"), buffer_BP[:, span])
        return out_BK.mul_(self.dim**-0.5)

    def estimate_seconds(self, rows: int, device: torch.device) -> float:
        """Estimate how long projecting this many rows will take, by timing a few blocks."""
        shared = max(1, min(rows, self.rows_to_share))
        sample = torch.ones(shared, min(self.buffer_width, 4 * self._block_size), device=device)
        for _ in range(2):  # the first pass warms up
            start = time.perf_counter()
            self._multiply(sample.new_zeros(shared, self.dim), 0, sample).cpu()
            elapsed = time.perf_counter() - start
        return elapsed * self.buffer_width / sample.shape[1] * -(-rows // shared)

    def _multiply(self, out_BK: Tensor, key: int, gradient_BP: Tensor) -> Tensor:
        for first in range(0, gradient_BP.shape[1], self._block_size):
            block = gradient_BP[:, first : first + self._block_size]
            out_BK.addmm_(block, sign_block(key, first, block.shape[1], self.dim, block.device))
        return out_BK
