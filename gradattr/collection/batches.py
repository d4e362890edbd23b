"""Chooses the batch size, puts rows into batches, and shares the batches among ranks. The collector uses this."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradattr.data import BATCH_TOKENS, Examples, plan_batches
from gradattr.gradients.forward import ForwardPass
from gradattr.gradients.logits import LOGITS_AT_ONCE
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.memory import free_bytes
from gradattr.models.names import text_config
from gradattr.models.state import is_checkpointed

Group = list[np.ndarray]  # batches of row numbers that are projected together; usually a single batch

# Ranks send their results this often. Longer rounds balance better, and shorter ones lose less to an interruption.
_ROUND_SECONDS = 20
_ROUND_BYTES = 1 << 26  # of results, from each rank
# A CPU runs two batches of fused blocks at once, so larger ones cost more in memory than they gain in time.
_FUSED_CPU_TOKENS = 400
# Past the upper bound a GPU gains nothing, and more work is lost to an interruption.
_GPU_TOKENS = 256, 32768
_BYTES_PER_LOGIT = 10  # the logits, their gradient in float32, and that gradient in the model's precision


def default_batch_tokens(forward: ForwardPass, *, fused: bool) -> int:
    """Return the default of --batch-tokens: a constant on a CPU, and as many as fit on a GPU."""
    if forward.device.type != "cuda":
        return _FUSED_CPU_TOKENS if fused else BATCH_TOKENS["cpu"]
    devices = {weight.device for weight in forward.model.parameters() if weight.is_cuda} | {forward.device}
    return tokens_that_fit(forward, sum(map(free_bytes, devices)), fused=fused)


def tokens_that_fit(forward: ForwardPass, free_bytes: int, *, fused: bool) -> int:
    """Estimate how many tokens fit in half the free memory. The rest is for optimizer state and targets."""
    config = text_config(forward.model)
    if not all(isinstance(getattr(config, key, None), int) for key in ("hidden_size", "num_hidden_layers")):
        return BATCH_TOKENS["cuda"]
    block_bytes = _activations_per_token(config) * forward.dtype.itemsize * (1 if fused else 3)
    if any(map(is_checkpointed, forward.model.modules())):
        activation_bytes = 2 * block_bytes + config.num_hidden_layers * config.hidden_size * forward.dtype.itemsize
    else:
        activation_bytes = (config.num_hidden_layers + 1) * block_bytes
    budget, logit_bytes = free_bytes // 2, forward.vocabulary * _BYTES_PER_LOGIT
    tokens = max(
        budget // (activation_bytes + logit_bytes),
        (budget - LOGITS_AT_ONCE["cuda"] * _BYTES_PER_LOGIT) // activation_bytes,
    )
    minimum, maximum = _GPU_TOKENS
    return min(max(tokens // minimum * minimum, minimum), maximum)


def _activations_per_token(config: Any) -> int:
    """Count the numbers that a fused block saves for the backward pass of one token."""
    mlp_width = getattr(config, "intermediate_size", None)
    mlp_width = mlp_width if isinstance(mlp_width, int) else 4 * config.hidden_size
    active_experts = getattr(config, "num_experts_per_tok", None)
    if isinstance(active_experts, int):
        mlp_width = active_experts * (getattr(config, "moe_intermediate_size", mlp_width) + config.hidden_size // 2)
    return 6 * config.hidden_size + 2 * mlp_width


def plan_groups(
    examples: Examples,
    rows: np.ndarray,
    *,
    batch_tokens: int,
    max_rows: int,
    longest_batched: float,
    rows_per_group: int,
) -> list[Group]:
    """Batch rows of similar length, and group the batches. Rows longer than `longest_batched` get a batch each."""
    runs_alone = examples.tokens[rows] > longest_batched
    batches = plan_batches(examples, rows[runs_alone], token_budget=batch_tokens, max_rows=1)
    batches += plan_batches(examples, rows[~runs_alone], token_budget=batch_tokens, max_rows=max_rows)
    groups: list[Group] = []
    free_rows = 0
    for batch in batches:
        if len(batch) > free_rows:
            groups.append([])
            free_rows = max(len(batch), rows_per_group)
        groups[-1].append(batch)
        free_rows -= len(batch)
    return groups


def padded_tokens(examples: Examples, group: Group) -> int:
    """Count a group's tokens, including padding. A preference pair has two sequences."""
    total = 0
    for rows in group:
        sequences = len(rows) * (2 if examples.is_pair[rows[0]] else 1)
        total += sequences * int(examples.lengths[rows].max())
    return total


def split_into_rounds(
    groups: Iterator[Group], examples: Examples, ranks: Ranks, row_bytes: int
) -> Iterator[list[list[Group]]]:
    """Yield, for each round, the groups of every rank. In a single process a round is one group.

    A round's size is set from the speed of the previous round.
    """
    # The budget counts tokens and not batches, because short rows may be followed by long ones.
    token_budget = 0.0
    while True:
        round_groups, costs, round_tokens, round_bytes = [], [], 0, 0
        for group in groups:
            round_groups.append(group)
            costs.append(padded_tokens(examples, group))
            round_tokens += costs[-1]
            round_bytes += sum(map(len, group)) * row_bytes
            if (round_tokens >= token_budget or round_bytes >= _ROUND_BYTES * ranks.count) and len(
                round_groups
            ) % ranks.count == 0:
                break
        if not round_groups:
            return
        start_time = time.monotonic()
        yield balance(round_groups, costs, ranks.count, equal_counts=ranks.sharded)
        token_budget = round_tokens / (time.monotonic() - start_time + 1e-9) * _ROUND_SECONDS if ranks.count > 1 else 0


def balance(groups: list[Group], costs: list[int], ranks: int, *, equal_counts: bool) -> list[list[Group]]:
    """Assign each group, from the largest down, to the rank that has the least work so far.

    Sharded ranks run in lockstep, so they need `equal_counts` of groups.
    """
    groups_by_rank: list[list[Group]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(groups)), key=lambda index: -costs[index]):
        rank = min(range(ranks), key=lambda rank: (len(groups_by_rank[rank]) if equal_counts else 0, loads[rank]))
        groups_by_rank[rank].append(groups[index])
        loads[rank] += costs[index]
    return groups_by_rank
