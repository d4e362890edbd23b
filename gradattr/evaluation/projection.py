"""`evaluate projection`: compares a store's cosines with unprojected ones, between all pairs of a sample of rows."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from gradattr.attribution.exact.scorer import ExactScorer, check_model_matches_store, work_folder
from gradattr.attribution.exact.target_gradients import TargetMean
from gradattr.attribution.exact.tokenized_rows import retokenize_training_rows
from gradattr.attribution.from_stores.open_stores import row_set_of
from gradattr.attribution.from_stores.similarity import as_float64
from gradattr.collection.checkpoints import specs_by_checkpoint
from gradattr.collection.collector import open_collector
from gradattr.collection.probe import take_probe
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import WorkOptions
from gradattr.config.declare import declared_options
from gradattr.config.model import ModelOptions
from gradattr.config.train import EvaluateOptions
from gradattr.data import Examples
from gradattr.errors import GradattrError
from gradattr.evaluation.baselines import draw
from gradattr.evaluation.results import Estimate, ProjectionAccuracy
from gradattr.gradients.reducers import ProjectionReducer
from gradattr.models.distributed.ranks import ONE_PROCESS
from gradattr.store.header import Header
from gradattr.store.reader import (
    Store,
    available_dims,
    checkpoint_count,
    open_store,
    read_header,
    read_norms,
    read_rows,
    with_dimension,
)
from gradattr.utils.console import format_count, note


def measure_projection(options: EvaluateOptions, keywords: Mapping[str, Any]) -> ProjectionAccuracy:
    """Measure the error of each dimension in --store. `keywords` holds the options that the user set."""
    store = _last_checkpoint(open_store(options.store))
    header, name = read_header(store), str(store.path)
    if header.projection.kind == "none" or header.features != "gradient":
        raise GradattrError(f"{name} was not projected, so it has no projection error.")
    if header.fixed.get("loss_fn"):
        raise GradattrError(f"{name} was made with a loss_fn, which evaluate cannot repeat.")
    rows = draw(np.flatnonzero(read_norms(store, store.dims[0]) > 0), options.sample, options.seed, 0)
    if len(rows) < 3:
        raise GradattrError(f"{name} has {format_count(len(rows), 'row')} with a gradient, but at least 3 are needed.")
    overrides = {item.key: keywords[item.key] for item in declared_options(ModelOptions) if item.key in keywords}
    spec = specs_by_checkpoint(GradientSpec.from_store(store, overrides))[-1]
    with ExitStack() as stack:
        row_tokenizer = ModelTokenizer(spec.loading)
        spec, examples = retokenize_training_rows(
            spec, row_tokenizer, row_set_of(store, name), options.data, "--data", stack
        )
        sample = stack.enter_context(examples.take(rows))
        targets = _collect_as_targets(spec, sample, header, name)
        scorer = ExactScorer(
            specs=[(1.0, spec)],
            work=WorkOptions(),
            ranks=ONE_PROCESS,
            train=sample,
            means=[TargetMean("the sample", sample, np.array([row]), spec.objective) for row in range(len(rows))],
            unit=True,
            target_memory=None,
            folder=stack.enter_context(work_folder(None)),
        )
        exact = scorer.score(np.arange(len(rows))).scores.astype(np.float64)
    pairs = ~np.eye(len(rows), dtype=bool)
    estimates, largest, correlations = {}, {}, {}
    for dim in available_dims(store):
        stored = as_float64(read_rows(with_dimension(store, dim), dim, rows), unit=True)
        cosines = (stored @ targets[dim].T).clip(-1, 1)
        estimates[dim] = _root_mean_square(cosines - exact)
        largest[dim] = float(np.abs(cosines - exact)[pairs].max())
        correlations[dim] = float(np.corrcoef(cosines[pairs], exact[pairs])[0, 1])
    heading = (
        f"Cosines from {name} ({header.number_format}, transform {header.transform}) against unprojected ones, "
        f"between {len(rows):,} of its {len(store):,} rows."
    )
    return ProjectionAccuracy(estimates, largest, correlations, float(exact[pairs].std()), heading)


def _last_checkpoint(store: Store) -> Store:
    if checkpoint_count(store) == 1:
        return store
    note(f"{store.path} holds {checkpoint_count(store)} checkpoints. The last one is measured.")
    return store.checkpoint(-1)


def _collect_as_targets(spec: GradientSpec, sample: Examples, header: Header, name: str) -> dict[int, np.ndarray]:
    """Return the sample as unit vectors for each dimension, collected as `collect --like` collects targets."""
    with open_collector(spec, WorkOptions()) as collector:
        probe = take_probe(collector.model, collector.backend.forward)
        check_model_matches_store(collector, probe, header, name)
        rows, reducer = np.arange(len(sample)), ProjectionReducer(collector.projectors)
        vectors = collector.compute(sample, rows, collector.target_transform, reducer, "targets").vectors
    return {
        dim: matrix / np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)
        for dim, matrix in vectors.items()
    }


def _root_mean_square(errors: np.ndarray) -> Estimate:
    """Return the RMS of the entries off the diagonal. Pairs share rows, so the interval is a jackknife over rows."""
    count, squares = len(errors), errors**2
    np.fill_diagonal(squares, 0)
    leave_one_out = (squares.sum() - squares.sum(axis=0) - squares.sum(axis=1)).clip(0) / ((count - 1) * (count - 2))
    return Estimate.around(
        np.sqrt(squares.sum() / (count * (count - 1))), (count - 1) * np.sqrt(leave_one_out).var(), count - 1
    )
