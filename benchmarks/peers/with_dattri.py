"""dattri-llm: its hooks around the frozen pass's own loop, and its attributors on projected stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dattri.func.projection  # noqa: F401  (dattri-llm would import it inside the timed part)
import numpy as np
import torch
from dattri_llm import (
    AttributionArguments,
    EKFACAttributor,
    GradientStorageManager,
    HookManager,
    HookManagerConfig,
    KFACAttributor,
    KroneckerCovarianceCallback,
    OffloadCallback,
)
from dattri_llm.utils.module import rms_norm_module_kwargs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.peers.shared import DAMPINGS, NUMBERS, Rows, Scores, Task, cosine, frozen, layers_of, side_for
from benchmarks.support.models import padded, summed_row_losses

_HEAD = "lm_head"


def _config(layers: dict[str, nn.Module], style: str, seed: int, shares: dict[str, float] | None) -> HookManagerConfig:
    """`shares` of the numbers for each layer, or else the same for all."""
    norms = {name: layer for name, layer in layers.items() if layer.weight.ndim == 1}
    projections = {}
    for index, name in enumerate(layers):
        item = NUMBERS * shares[name] if shares else NUMBERS / len(layers)
        if style == "dense" or name in norms:
            # A matrix is built from an identity as wide as the layer's gradient, so layers of one size share it.
            projection = {"style": "dense", "proj_dim": max(1, round(item)), "proj_seed": seed, "include_bias": False}
        else:
            side = max(1, round(item**0.5)) if shares else side_for(NUMBERS, len(layers))
            projection = {"style": "logra", "proj_dim": side, "proj_seed": 2 * (seed * len(layers) + index)}
        projections[name] = projection | {"proj_max_batch_size": 8, "proj_type": "rademacher"}
    return HookManagerConfig(
        hook_types=dict.fromkeys(layers, "linear_io"),
        layer_types=dict.fromkeys(norms, "nn.RMSNorm"),
        module_kwargs={name: {"has_bias": False} for name, layer in layers.items() if isinstance(layer, nn.Linear)}
        | {
            name: rms_norm_module_kwargs(normalized_shape=len(norm.weight), eps=norm.variance_epsilon)
            for name, norm in norms.items()
        },
        projection_kwargs=projections,
        capture_style="materialized",
        include_frozen=True,
    )


def _losses_by_position(model: nn.Module, rows: Rows) -> Tensor:
    """A hooked head must see rows and positions apart, so only the positions that no row labels are left out."""
    ids, labels = padded(rows)
    kept = (labels != -100).any(0).nonzero()[:, 0]
    logits, labels = model(input_ids=ids, logits_to_keep=kept).logits, labels[:, kept]
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    return (losses.sum(1) / (labels != -100).sum(1)).sum()


class _Collector:
    def __init__(self, model: nn.Module, config: HookManagerConfig, adam: torch.optim.Adam | None) -> None:
        self.hooks = HookManager(model, config=config, optimizer=adam)
        self._model = model
        self._loss = _losses_by_position if _HEAD in config.hook_types else summed_row_losses
        # The first pass builds the matrices. On two tokens, that cost can be told from the rows'.
        with self.hooks.collect():
            self._loss(model, [{"input_ids": [1, 2], "labels": [1, 2]}]).backward()
        self._offload: OffloadCallback | None = None

    def write(self, rows: Rows, out: Path, batch_tokens: int = 512) -> None:
        store = GradientStorageManager(str(out))
        if self._offload is None:
            self._offload = OffloadCallback(offload_interval=16, file_manager=store)
            self.hooks.add_callback(self._offload)
        self._offload.file_manager = store
        order = sorted(range(len(rows)), key=lambda row: -len(rows[row]["input_ids"]))
        waiting = [rows[row] for row in order]
        with self.hooks.collect():
            while waiting:
                size = max(1, batch_tokens // len(waiting[0]["input_ids"]))
                self._loss(self._model, waiting[:size]).backward()
                del waiting[:size]
        np.save(out / "places.npy", np.argsort(order))


@contextmanager
def _collector(
    model: nn.Module, config: HookManagerConfig, adam: torch.optim.Adam | None = None
) -> Iterator[_Collector]:
    with frozen(model):
        collector = _Collector(model, config, adam)
        yield collector
        collector.hooks.remove()


def collect(
    model: nn.Module,
    rows: Rows,
    out: Path,
    pattern: str,
    batch_tokens: int = 512,
    seed: int = 0,
    style: str = "logra",
    shares: dict[str, float] | None = None,
) -> None:
    with _collector(model, _config(layers_of(model, pattern), style, seed, shares)) as collector:
        collector.write(rows, out, batch_tokens)


def read(out: Path) -> np.ndarray:
    store = GradientStorageManager(str(out))
    records = [record for file, _ in store.iter_steps(store.available_steps()) for record in store.load_records(file)]
    batches = [torch.cat([block.flatten(1) for _, block in sorted(r.gradient.data.items())], 1) for r in records]
    return torch.cat(batches).numpy()[np.load(out / "places.npy")]


def _influences(task: Task, kind: type, covariances: dict | None) -> Scores:
    """Without covariances, the attributor takes each layer's whole Fisher matrix in place of Kronecker factors."""
    train, targets = task.scratch / "train", task.scratch / "targets"
    attributor = kind(AttributionArguments(output_dir=str(task.scratch / "scores")))
    fit = attributor.fit(
        str(train), str(task.scratch / f"{kind.__name__}-{bool(covariances)}"), covariances=covariances
    )
    for damping in DAMPINGS:
        result = attributor.attribute_from_cache(train, targets, damping=damping, relative_damping=True, fisher_dir=fit)
        scores = result.agnostic_matrix()[1]
        yield f"damping {damping:g}", scores[np.load(train / "places.npy")][:, np.load(targets / "places.npy")]


def factored(task: Task) -> Scores:
    config = _config(layers_of(task.model, task.pattern), "logra", task.seed, None)
    with _collector(task.model, config) as collector:
        collector.write(task.targets, task.scratch / "targets")
        covariances = KroneckerCovarianceCallback()
        collector.hooks.add_callback(covariances)
        collector.write(task.train, task.scratch / "train")
    methods = {"K-FAC": (KFACAttributor, covariances.result()), "EK-FAC": (EKFACAttributor, covariances.result())}
    for method, (kind, fit) in (methods | {"Fisher": (KFACAttributor, None)}).items():
        yield from ((f"{method}, {name}", scores) for name, scores in _influences(task, kind, fit))


def dense(task: Task) -> Scores:
    config = _config(layers_of(task.model, task.pattern), "dense", task.seed, None)
    with _collector(task.model, config, task.adam()) as collector:
        collector.write(task.train, task.scratch / "steps")
        collector.hooks.precondition = False
        collector.write(task.train, task.scratch / "train")
        collector.write(task.targets, task.scratch / "targets")
    steps, train, targets = (torch.from_numpy(read(task.scratch / name)) for name in ("steps", "train", "targets"))
    yield "cosine", cosine(train, targets)
    yield "LESS", cosine(steps, targets)
    yield from ((f"Fisher, {name}", scores) for name, scores in _influences(task, KFACAttributor, None))
