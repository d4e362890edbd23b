"""How large batches are, and which rank gets which."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradattr.data import BATCH_TOKENS, Examples
from gradattr.gradients.forward import Forward
from gradattr.gradients.logits import LOGITS_AT_ONCE
from gradattr.models.memory import free_bytes
from gradattr.models.names import text_config
from gradattr.models.ranks import Ranks
from gradattr.models.state import is_checkpointed

Group = list[np.ndarray]  # batches of row numbers whose results are finished together; most often just one

# Ranks report back this often: seldom enough for uneven batches to even out, and often enough to lose little.
_ROUND_SECONDS = 20
_ROUND_BYTES = 1 << 26  # of results, from each rank
# A CPU runs two batches of fused blocks at once, so larger ones cost more in memory than they gain in time.
_FUSED_CPU_TOKENS = 400
# Past the upper bound a GPU gains nothing, and more work is lost to an interruption.
_GPU_TOKENS = 256, 32768
_BYTES_PER_LOGIT = 10  # the logits, their float32 slope, and that in their own precision


def default_batch_tokens(forward: Forward, *, fused: bool) -> int:
    if forward.device.type != "cuda":
        return _FUSED_CPU_TOKENS if fused else BATCH_TOKENS["cpu"]
    devices = {weight.device for weight in forward.model.parameters() if weight.is_cuda} | {forward.device}
    return tokens_that_fit(forward, sum(map(free_bytes, devices)), fused=fused)


def tokens_that_fit(forward: Forward, free_bytes: int, *, fused: bool) -> int:
    """Half of the memory is left for optimizer state, exact targets and a poor estimate."""
    config = text_config(forward.model)
    if not all(isinstance(getattr(config, key, None), int) for key in ("hidden_size", "num_hidden_layers")):
        return BATCH_TOKENS["cuda"]
    block = _block_numbers(config) * forward.dtype.itemsize * (1 if fused else 3)
    if any(map(is_checkpointed, forward.model.modules())):
        activations = 2 * block + config.num_hidden_layers * config.hidden_size * forward.dtype.itemsize
    else:
        activations = (config.num_hidden_layers + 1) * block
    room, logits = free_bytes // 2, forward.vocabulary * _BYTES_PER_LOGIT
    tokens = max(room // (activations + logits), (room - LOGITS_AT_ONCE["cuda"] * _BYTES_PER_LOGIT) // activations)
    least, most = _GPU_TOKENS
    return min(max(tokens // least * least, least), most)


def _block_numbers(config: Any) -> int:
    """What a fused block keeps of one token for its backward pass."""
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    chosen = getattr(config, "num_experts_per_tok", None)
    if isinstance(chosen, int):
        inner = chosen * (getattr(config, "moe_intermediate_size", inner) + config.hidden_size // 2)
    return 6 * config.hidden_size + 2 * inner


def padded_tokens(examples: Examples, group: Group) -> int:
    return sum(int(examples.lengths[rows].max()) * len(rows) * (1 + int(examples.is_pair[rows[0]])) for rows in group)


def in_rounds(groups: Iterator[Group], examples: Examples, ranks: Ranks, row_bytes: int) -> Iterator[list[list[Group]]]:
    """Each rank's share of one round after another, sized by how long the last took. A lone rank's is one group."""
    # In tokens, not batches: short rows may be followed by long ones.
    budget = 0.0
    while True:
        taken, costs, cost, size = [], [], 0, 0
        for group in groups:
            taken.append(group)
            costs.append(padded_tokens(examples, group))
            cost += costs[-1]
            size += sum(map(len, group)) * row_bytes
            if (cost >= budget or size >= _ROUND_BYTES * ranks.count) and len(taken) % ranks.count == 0:
                break
        if not taken:
            return
        began = time.monotonic()
        yield balance(taken, costs, ranks.count, equal_counts=ranks.sharded)
        budget = cost / (time.monotonic() - began + 1e-9) * _ROUND_SECONDS if ranks.count > 1 else 0


def balance(groups: list[Group], costs: list[int], ranks: int, *, equal_counts: bool) -> list[list[Group]]:
    """The costliest group goes to the rank with the least work, and so on."""
    shares: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(groups)), key=lambda index: -costs[index]):
        rank = min(range(ranks), key=lambda rank: (len(shares[rank]) if equal_counts else 0, loads[rank]))
        shares[rank].append(groups[index])
        loads[rank] += costs[index]
    return shares
