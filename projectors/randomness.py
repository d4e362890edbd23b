"""Counter-based random numbers for the projectors and for new LoRA adapters.

Only integer arithmetic is used, so a seed gives the same numbers on every device and in every version of torch.
"""

from hashlib import blake2b

import torch
from torch import Tensor


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


_STEP, _FIRST_MIX, _SECOND_MIX = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def stream_key(*labels: int | str) -> int:
    """Hash labels, such as a seed and a parameter's name, into the 64-bit key of a random stream."""
    digest = blake2b("\0".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _shift_right(words: Tensor, bits: int) -> Tensor:
    # torch's shift copies the sign bit, so the top bits are masked off.
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def random_words(key: int, counters: Tensor) -> Tensor:
    """Return the outputs at `counters` of SplitMix64 (Steele, Lea and Flood, 2014) seeded with `key`, as int64."""
    words = (counters + 1) * _STEP + key
    words = (words ^ _shift_right(words, 30)) * _FIRST_MIX
    words = (words ^ _shift_right(words, 27)) * _SECOND_MIX
    return words ^ _shift_right(words, 31)


def random_integers(key: int, count: int, bound: int) -> Tensor:
    """Return `count` integers in [0, bound). The bias from the modulo is below bound / 2^63."""
    return _shift_right(random_words(key, torch.arange(count)), 1) % bound


def random_signs(key: int, count: int) -> Tensor:
    """Return `count` floats that are each +1 or -1."""
    return 1.0 - 2.0 * random_integers(key, count, 2).to(torch.float32)
