"""Takes a probe: a few of a model's outputs, on fixed tokens and on some of the user's rows.

A probe is saved in a store's header. It reveals changes that a hash of the weights misses, such as an edited config,
a hook or another loss_fn, so that a changed model cannot resume the store. `store/compare.py` compares two probes.

In tensor names, S is sequences, T is tokens, V is the vocabulary and F is the hidden size.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

from gradattr.collection.collector import Collector
from gradattr.collection.header import check_same_on_all_ranks
from gradattr.collection.loaded_model import LoadedModel, load_transform, open_model
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import StoredExamples
from gradattr.data import Examples
from gradattr.data.flags import EMPTY
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import ForwardPass, LogitMask, find_forward
from gradattr.gradients.hidden_states import HiddenStates
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.memory import is_out_of_memory, upload
from gradattr.models.names import input_embedding, text_config
from gradattr.models.settings import config_settings, describe_user_hooks, flatten_settings, is_custom_code
from gradattr.store.header import Checkpoint, Header, Probe
from projectors import Sketch

T = TypeVar("T")

_LOGIT_TOKENS, _LOGITS_KEPT = 32, 4
_GRADIENT_TOKENS = 256
_GRADIENT_NUMBERS = 16  # each gradient is reduced to this many numbers
# The longest row is always probed. Other rows are added until all have about this many tokens.
_ROW_TOKENS, _MAX_ROWS = 256, 12
_MIN_ROWS_WITH_USER_CODE = 3


def take_probe(model: LoadedModel, forward: ForwardPass) -> Probe:
    """Take the part of the probe that does not depend on the data, and that any two stores can compare."""
    config, embedding, hooks = (
        text_config(model.module),
        input_embedding(model.module),
        describe_user_hooks(model.module),
    )
    embedding_collected = any(weight is embedding.weight for weight in model.selection.parameters.values())
    device = model.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    # Sharded ranks must all make the same calls, but only some of them may have hooks.
    probes_gradient = hooks and not forward.sharded
    return Probe(
        config=dict(flatten_settings(config_settings(config))) | {"hooks": hooks},
        transformers=transformers.__version__,
        padding=embedding.padding_idx if embedding_collected else None,
        live=model.live or is_custom_code(config),
        logits=_run_on_fixed_tokens(_fixed_logits, forward, _LOGIT_TOKENS),
        environment=f"{model.dtype} on {hardware} with torch {torch.__version__}",
        gradient=_run_on_fixed_tokens(_fixed_gradient, forward, _GRADIENT_TOKENS) if probes_gradient else None,
    )


def probed_checkpoint(spec: GradientSpec, ranks: Ranks) -> Checkpoint:
    """Load one checkpoint of a series, only to describe it in the header."""
    with open_model(spec, ranks) as model:
        with cudnn_attention_disabled(model.device):
            forward = find_forward(model.module, model.device, ranks)
        return model.checkpoint_with(load_transform(spec, model, ranks), take_probe(model, forward))


def with_probed_rows(header: Header, collector: Collector, examples: Examples, resumed: Header | None = None) -> Header:
    """Add the results of a few rows to the probe, if the model is live or there is a loss_fn.

    Each row runs alone, so its result does not depend on the batch size. The rows are those that the `resumed` store
    probed, since rows may have been appended. A series probes them at its first checkpoint. All ranks must call this.
    """
    first, *later = header.checkpoints
    probe, loss_fn, loaded = first.probe, collector.spec.loss_fn, collector.model.checkpoint
    is_at_first = (first.weights, first.adapter) == (loaded.weights, loaded.adapter)
    if not probe or not is_at_first or not (probe.live or loss_fn):
        return header
    if examples not in collector.probed_rows:
        check_same_on_all_ranks(collector.ranks, header, examples)  # ranks with other rows would hang
        stored = resumed and resumed.checkpoints[0].probe
        if collector.ranks.broadcast(bool(stored and stored.rows)):
            rows = [int(row) for row in (stored and stored.rows) or () if int(row) < len(examples)]
        else:
            rows = _choose_rows(examples, _MIN_ROWS_WITH_USER_CODE if loss_fn or probe.config["hooks"] else 0)
        collector.probed_rows[examples] = _row_results(collector, examples, collector.ranks.broadcast(rows))
    return replace(
        header, checkpoints=(replace(first, probe=replace(probe, rows=collector.probed_rows[examples])), *later)
    )


def with_reference_config(header: Header, collector: Collector) -> Header:
    """Add the config of the current objective's --reference model, so that a run cannot resume after it is edited."""
    backend = collector.backend
    reference = None if isinstance(backend, HiddenStates) else backend.objective.reference
    first, *later = header.checkpoints
    if reference is None or first.probe is None or reference.forward.model is backend.forward.model:
        return header
    config = dict(flatten_settings(config_settings(text_config(reference.forward.model))))
    return replace(header, checkpoints=(replace(first, probe=replace(first.probe, reference_config=config)), *later))


def _choose_rows(examples: Examples, min_rows: int) -> list[int]:
    """Choose the longest row, and others that are spread evenly over the set."""
    usable = np.flatnonzero(examples.flags & int(EMPTY) == 0)
    if not len(usable):
        return []
    tokens = examples.tokens[usable]
    count = int(np.clip((_ROW_TOKENS - tokens.max()) // tokens.mean(), min_rows, _MAX_ROWS))
    spread = np.linspace(0, len(usable) - 1, count).round().astype(int)
    return np.unique(usable[[tokens.argmax(), *spread]]).tolist()


def _row_results(collector: Collector, examples: Examples, rows: list[int]) -> dict[str, list[float]]:
    """Return the loss and a small sketch of the gradient for each of the rows, keyed by row number."""
    backend = collector.backend
    shapes = {"hidden": (backend.width,)} if isinstance(backend, HiddenStates) else collector.model.selection.shapes
    reducer = ProjectionReducer([Sketch(shapes, _GRADIENT_NUMBERS, seed=0)])

    def result(index: int) -> list[float]:
        computed = collector.compute(examples, np.array([index]), None, reducer, "")
        return _to_json_floats(torch.tensor([computed.losses[0], *computed.vectors[_GRADIENT_NUMBERS][0]]))

    with ExitStack() as stack:
        indices = rows
        if rows and isinstance(examples, StoredExamples):  # a finished store is checked without tokenizing every row
            with collector.ranks.share_errors():
                examples, indices = stack.enter_context(examples.take(np.array(rows))), list(range(len(rows)))
        usable = {row: index for row, index in zip(rows, indices, strict=True) if not examples.flags[index] & EMPTY}
        return _run_deterministically(
            lambda: {str(row): result(index) for row, index in usable.items()}, collector.model.device
        )


def _run_on_fixed_tokens(compute: Callable[[ForwardPass, int], T], forward: ForwardPass, count: int) -> T:
    """Call `compute` with `count` tokens, or with as many as fit in the model's context and in memory."""
    count = min(count, getattr(text_config(forward.model), "max_position_embeddings", None) or count)
    while True:
        try:
            return _run_deterministically(partial(compute, forward, count), forward.device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or forward.sharded or count == 1:
                raise
        count //= 2


@torch.no_grad()
def _fixed_logits(forward: ForwardPass, count: int) -> list[list[float]]:
    """Return a few centred logits for each token. The choice of tokens and logits is part of the store format."""
    positions_T = np.arange(count)
    ids_T = (7919 * positions_T**2 + 104_729 * positions_T + 11) % input_embedding(forward.model).num_embeddings
    with forward.attention_kernels(len(ids_T)):
        logits_TV = _all_logits(forward, ids_T)
    step = max(1, logits_TV.shape[1] // (_LOGITS_KEPT + 1))
    return [
        _to_json_floats(row) for row in logits_TV[:, step::step][:, :_LOGITS_KEPT] - logits_TV.mean(1, keepdim=True)
    ]


def _fixed_gradient(forward: ForwardPass, count: int) -> list[float]:
    """Summarize the gradient at the embedding's output, which reveals hooks that change only the backward pass."""
    embedding = input_embedding(forward.model)
    ids_T = 104_729 * np.arange(count) % embedding.num_embeddings
    offset_TF = embedding.weight.new_zeros(len(ids_T), embedding.weight.shape[1], requires_grad=True)
    with (
        torch.enable_grad(),
        forward.attention_kernels(len(ids_T)),
        embedding.register_forward_hook(lambda _, __, output: output + offset_TF),
    ):
        logits_TV = _all_logits(forward, ids_T)
        loss = cross_entropy(
            logits_TV, upload(np.roll(ids_T, -1) % forward.vocabulary, logits_TV.device), reduction="sum"
        )
        (gradient_TF,) = torch.autograd.grad(loss, offset_TF)
    # Sums with varying weights, in which a change to any number shows.
    weighted = gradient_TF.flatten().cpu().double() * torch.arange(gradient_TF.numel()).cos()
    return _to_json_floats(torch.stack([part.sum() for part in weighted.chunk(_GRADIENT_NUMBERS)]))


def _all_logits(forward: ForwardPass, ids_T: np.ndarray) -> Tensor:
    everywhere_ST = LogitMask.of(np.ones((1, len(ids_T)), bool), forward.device)
    return forward.logits(upload(ids_T[None], forward.device), everywhere_ST).float()


def _to_json_floats(values: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in values.nan_to_num(0, 0, 0).tolist()]


def _run_deterministically(compute: Callable[[], T], device: torch.device) -> T:
    """Call `compute` with a fixed seed and deterministic GPU kernels, then restore the caller's settings."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), cudnn_attention_disabled(device):
        torch.default_generator.manual_seed(0)
        if not on_gpu:
            return compute()
        torch.cuda.default_generators[device.index].manual_seed(0)
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        try:
            try:
                # Attention's backward pass is deterministic only in the strict mode.
                torch.use_deterministic_algorithms(True)
                return compute()
            except RuntimeError as error:
                if "determin" not in str(error):
                    raise
                torch.use_deterministic_algorithms(True, warn_only=True)  # some operation has no such kernel
                return compute()
        finally:
            torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
