"""bergson: its collector on a loaded model, and its projected recipes."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import torch
from bergson.collection import collect_gradients
from bergson.config.config import DataConfig, DistributedConfig, HessianConfig, IndexConfig, InversionConfig
from bergson.data import allocate_batches, load_gradients, load_module_gradients
from bergson.gradients import AdamNormalizer
from bergson.hessians.apply_hessian import EkfacApplicator, EkfacConfig
from bergson.hessians.hessian_approximations import approximate_hessians
from bergson.hessians.inversion import invert_psd_matrix
from bergson.utils.math import compute_lambda
from bergson.utils.worker_utils import processor_for
from datasets import Dataset
from torch import Tensor, nn

from benchmarks.peers.shared import (
    DAMPINGS,
    NUMBERS,
    Rows,
    Scores,
    Task,
    cosine,
    frozen,
    layers_of,
    ridge_scores,
    side_for,
)


def collect(
    model: nn.Module,
    rows: Rows,
    out: Path,
    pattern: str,
    numbers: int | None = NUMBERS,
    batch_tokens: int = 512,
    seed: int = 0,
    dense: bool = False,
    adam: torch.optim.Adam | None = None,
) -> None:
    """With `dense`, one matrix for the whole gradient, in place of two small ones for each layer."""
    chosen = layers_of(model, pattern).values()
    layers = {name: layer for name, layer in model.base_model.named_modules() if layer in chosen}
    config = IndexConfig(
        run_path=str(out),
        projection_dim=0 if numbers is None else numbers if dense else side_for(numbers, len(layers)),
        projection_target="global" if dense else "per_module",
        projection_seed=seed,
        loss_reduction="mean",
    )
    moments = {name: AdamNormalizer(adam.state[x.weight]["exp_avg_sq"]) for name, x in layers.items()} if adam else {}
    batches = allocate_batches([len(row["input_ids"]) for row in rows], batch_tokens)
    config.partial_run_path.mkdir(parents=True)
    with frozen(model):
        # bergson takes its number format from a weight that needs a gradient. Its own loader picks the embedding, which
        # costs a product with the whole vocabulary when that is tied to the head.
        min(model.parameters(), key=torch.numel).requires_grad_()
        data, processor = Dataset.from_list(rows), processor_for(config, moments)
        collect_gradients(model, data, processor, config, batches=batches, target_modules=set(layers))
    config.partial_run_path.rename(out)


def read(out: Path) -> np.ndarray:
    return np.array(load_gradients(out))


def _vectors(task: Task, **settings: object) -> tuple[Tensor, Tensor]:
    collect(task.model, task.train + task.targets, task.scratch / "both", task.pattern, seed=task.seed, **settings)
    return torch.from_numpy(read(task.scratch / "both")).split([len(task.train), len(task.targets)])


def trackstar_scores(train: Tensor, targets: Tensor, layers: int) -> Scores:
    """The steps of `bergson trackstar` from stored vectors, so that a setting costs no pass over the model."""
    blocks = [vectors.unflatten(1, (layers, -1)).transpose(0, 1) for vectors in (train, targets)]
    of_train, of_targets = (block.mT @ block / block.shape[1] for block in blocks)
    spectra = [dict(enumerate(map(torch.linalg.eigh, moments.double()))) for moments in (of_targets, of_train)]
    shares = {"unmixed": 0.0} | {f"mixed at {count}": compute_lambda(*spectra, count) for count in (100, 1000)}
    for (mixing, share), damping in itertools.product(shares.items(), DAMPINGS):
        mixed = share * of_targets + (1 - share) * of_train
        roots = torch.stack([invert_psd_matrix(moment, damping_factor=damping, power=-0.5) for moment in mixed])
        left, right = ((block @ roots).transpose(0, 1).flatten(1) for block in blocks)
        yield f"{mixing}, damping {damping:g}, cosine", cosine(left, right)
        yield f"{mixing}, damping {damping:g}, dot", left @ right.T


def trackstar(task: Task) -> Scores:
    return trackstar_scores(*_vectors(task), len(layers_of(task.model, task.pattern)))


def trackstar_adam(task: Task) -> Scores:
    return trackstar_scores(*_vectors(task, adam=task.adam()), len(layers_of(task.model, task.pattern)))


def dense_adam(task: Task) -> Scores:
    # The matrix is drawn again for each batch, so large ones pay.
    train, targets = _vectors(task, adam=task.adam(), dense=True, batch_tokens=6400)
    yield "cosine", cosine(train, targets)
    yield "dot", train @ targets.T
    yield from ((f"inverse Gram, {name}", scores) for name, scores in ridge_scores(train, targets))


def factored(task: Task) -> Scores:
    """The steps of `bergson ekfac` with a projection: the inverse meets the whole targets, which are then projected."""
    train, targets = task.scratch / "train", task.scratch / "targets"
    collect(task.model, task.train, train, task.pattern, seed=task.seed)
    collect(task.model, task.targets, targets, task.pattern, numbers=None)
    vectors, side = torch.from_numpy(read(train)), side_for(NUMBERS, len(layers_of(task.model, task.pattern)))
    for method in ("kfac", "shampoo"):
        fit = _fit(task, method, ev_correction=False)
        for damping in DAMPINGS[2:]:
            out = task.scratch / "preconditioned"
            shutil.rmtree(out, ignore_errors=True)
            settings = {"apply_batch_size": 32, "projection_dim": side, "projection_seed": task.seed}
            step = EkfacConfig(fit, str(targets), str(out), ev_correction=False, **settings)
            EkfacApplicator(step, InversionConfig(damping_factor=damping)).compute_ivhp_sharded()
            yield f"{method}, damping {damping:g}", vectors @ torch.from_numpy(_in_order_of(out, train)).T


def ekfac(task: Task) -> Scores:
    """The steps of `bergson ekfac`, with nothing projected."""
    train, targets = task.scratch / "train", task.scratch / "targets"
    collect(task.model, task.train, train, task.pattern, numbers=None)
    collect(task.model, task.targets, targets, task.pattern, numbers=None)
    vectors, fit = torch.from_numpy(read(train)), _fit(task, "kfac", ev_correction=True)
    for damping in DAMPINGS[1:4]:
        out = task.scratch / "preconditioned"
        shutil.rmtree(out, ignore_errors=True)
        step = EkfacConfig(fit, str(targets), str(out), ev_correction=True, apply_batch_size=32)
        EkfacApplicator(step, InversionConfig(damping_factor=damping)).compute_ivhp_sharded()
        yield f"damping {damping:g}", vectors @ torch.from_numpy(_in_order_of(out, train)).T


def _fit(task: Task, method: str, ev_correction: bool) -> str:
    config = IndexConfig(
        run_path=str(task.scratch / method),
        model=str(task.checkpoint),
        model_kwargs="attn_implementation=eager",
        data=DataConfig(dataset=str(task.data)),
        distributed=DistributedConfig(nproc_per_node=1),
        token_batch_size=512,
        loss_reduction="mean",
    )
    settings = HessianConfig(method=method, use_dataset_labels=True, ev_correction=ev_correction)
    return approximate_hessians(config, settings)


def _in_order_of(store: Path, other: Path) -> np.ndarray:
    by_layer = load_module_gradients(store)
    return np.hstack([by_layer[name] for name in load_module_gradients(other)])
