"""Checks the options of `collect`, and works out which sets to collect and where their stores go.

This module does not import torch, so that mistakes in the options are reported at once.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations, product
from pathlib import Path
from typing import Any

from gradattr.collection.spec import GradientSpec, inherited_options, model_as_adapter
from gradattr.config.collect import LOW_BIT_FORMATS, TRANSFORMS, CollectOptions
from gradattr.config.data import RowOptions
from gradattr.config.declare import flag, flatten, parse
from gradattr.config.recipes import with_recipe
from gradattr.config.rules import COLLECT_RULES, check_options_apply
from gradattr.data import SAMPLE_TARGET, SAMPLE_TRAIN
from gradattr.errors import GradattrError
from gradattr.store.array_record import is_npy, output_paths
from gradattr.store.number_formats import check_storable
from gradattr.store.reader import read_existing_header, read_header
from gradattr.store.shard_folder import is_store_name
from gradattr.utils.console import note

SAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PATH_OPTIONS = ("model", "adapter", "tokenizer", "data", "optimizer_state", "like", "reference", "direction")


@dataclass(frozen=True)
class Job:
    """One set of rows, and the store that it is written to."""

    data: Any
    rows: RowOptions
    out: str
    is_target: bool

    @property
    def prefix(self) -> str:
        """The prefix of this set's options, as in `target_limit`."""
        return "target_" if self.is_target else ""


@dataclass(frozen=True)
class Request:
    """A checked call of `collect`. The job of --data, if there is one, comes first."""

    options: CollectOptions
    spec: GradientSpec
    jobs: list[Job]

    def spec_of(self, job: Job, spec: GradientSpec) -> GradientSpec:
        """Adapt the training rows' spec, at any checkpoint, to this job."""
        if not job.is_target:
            return spec
        return replace(spec.for_targets(self.options.target_differentiated), tokens=self.options.target_tokens)

    def holds_rows(self, job: Job) -> bool:
        """Tell whether the job has training rows. With --like, the rows of --data are targets too."""
        return not job.is_target and self.options.like is None

    def settings(self, job: Job, spec: GradientSpec) -> dict[str, Any]:
        """Return the options that would collect this set alone, for its header. Paths are made absolute."""
        loading = self.options.loading if spec.checkpoints else spec.loading
        options = replace(self.options, data=job.data, rows=job.rows, out=job.out, loading=loading)
        options = replace(options, tokens=spec.tokens, gradient=spec.gradient, checkpoints=spec.checkpoints)
        options = replace(
            options, differentiated=spec.objective, follow=spec.follow, optimizer_state=spec.optimizer_state
        )
        settings = {key: value for key, value in flatten(options).items() if not key.startswith("target")}
        if TRANSFORMS[spec.gradient.transform].shares_fit and not self.holds_rows(job):
            like = spec.like_header
            fit_store = like.settings.get("fit", spec.like_name) if like else self.jobs[0].out
            settings["fit"] = os.path.abspath(fit_store)
        for key in _PATH_OPTIONS:
            settings[key] = _stored_path(settings[key])
        return {
            key: value for key, value in settings.items() if key not in ("loss_fn", "config", "dry_run", "overwrite")
        }


def _stored_path(value: Any) -> str | None:
    """Return a local path in full and a hub name as it is. An object without a name becomes None."""
    name = getattr(value, "name_or_path", value)
    if not isinstance(name, str) or not name:
        return None
    return os.path.abspath(name) if os.path.exists(name) else name


def read_request(values: Mapping[str, Any]) -> Request:
    """Parse and check the keywords of `collect`, and read the headers of any stores that will be resumed."""
    if isinstance(outs := values.get("target_out"), (list, tuple)):
        values = {**values, "target_out": ",".join(map(os.fspath, outs))}
    user_options = with_recipe(CollectOptions, values)
    if "like" in user_options:
        user_options = model_as_adapter(user_options)
        if user_options.get("transform") == "auto":  # the store's transform is used
            del user_options["transform"]
        values = inherited_options(read_header(user_options["like"]), user_options) | user_options
    else:
        values = _default_to_sample(user_options)
    options = parse(CollectOptions, values | _bytes_per_row_options(user_options))
    spec = GradientSpec.from_options(options, user_options)
    _check_sets(options, user_options)
    check_storable(options.gradient.store_dtype or "float16", options.gradient.projector)
    jobs = []
    if options.data is not None:
        jobs.append(Job(options.data, options.rows, _output_of_data(options), is_target=False))
    if options.target is not None:
        # With no other set, --out can only mean this one.
        only_out = options.out if options.data is None and "target_out" not in user_options else None
        sets = _target_sets(options.target, only_out or options.target_out)
        jobs += [Job(data, options.target_rows, out, is_target=True) for data, out in sets]
    _check_outputs_differ([Path(job.out) for job in jobs], spec)
    out_paths = [Path(job.out).resolve() for job in jobs]
    for name in spec.stores:
        if Path(name).resolve() in out_paths:
            raise GradattrError(f"--like {name} is also the output. Give another --out.")
    existing = {}
    for job in jobs:
        if not options.overwrite and (header := read_existing_header(job.out)):
            existing[job.out] = header
    return Request(options, replace(spec, stores={**existing, **spec.stores}), jobs)


def _target_sets(target: Any, out: str) -> list[tuple[Any, str]]:
    """Pair each target set with its store. Several files form one set, unless each is given its own store."""
    outs = [os.path.expanduser(name.strip()) for name in out.split(",")]
    files = target.split(",") if isinstance(target, str) and not os.path.exists(target) else target
    if len(outs) == 1 or not isinstance(files, (list, tuple)) or len(files) == 1 or isinstance(files[0], Mapping):
        return [(target, out)]
    if len(files) != len(outs):
        raise GradattrError(
            f"--target has {len(files)} sets and --target-out {len(outs)} names. Give one, or one for each."
        )
    return [(file.strip() if isinstance(file, str) else file, name) for file, name in zip(files, outs, strict=True)]


def _check_outputs_differ(outs: list[Path], spec: GradientSpec) -> None:
    """Raise an error if two stores would share a file, counting those for extra dimensions and checkpoints."""
    gradient = spec.gradient
    dims = gradient.proj_dim if gradient.features == "gradient" and gradient.projector != "none" else (0,)
    count = len(spec.checkpoints or ()) or 1
    for first, second in permutations(outs, 2):
        for path, other in product(output_paths(first, dims, count), output_paths(second, dims, count)):
            if _is_within(path, other, whole=is_npy(second)):
                raise GradattrError(f"Both sets would be written to {path}. Give another --out or --target-out.")


def _is_within(path: Path, other: Path, *, whole: bool) -> bool:
    """Tell whether `path` clashes with `other`. Unless `whole`, only names that a store uses inside it clash."""
    path, other = path.resolve(), other.resolve()
    if not path.is_relative_to(other):
        return False
    return whole or path == other or is_store_name(path.relative_to(other).parts[0])


def _default_to_sample(user_options: dict[str, Any]) -> dict[str, Any]:
    if user_options.keys() & {"model", "adapter", "checkpoints", "follow", "data", "config"}:
        return user_options
    note(f"No --model or --data was given, so this runs the bundled sample on {SAMPLE_MODEL}.")
    return {"model": SAMPLE_MODEL, "data": SAMPLE_TRAIN, "target": SAMPLE_TARGET} | user_options


def _bytes_per_row_options(user_options: Mapping[str, Any]) -> dict[str, Any]:
    """Expand --bytes-per-row. For a fixed size, one bit on many dimensions has the smallest error.

    These values must not change, because the same command and seed must keep giving the same rows.
    """
    if (budget := user_options.get("bytes_per_row")) is None:
        return {}
    preset = {"transform": "ekfac", "proj_dim": (8 * budget,), "store_dtype": "int1"}
    for key in sorted(user_options.keys() & {*preset, "projector", "features", "like", "follow"}):
        raise GradattrError(
            f"--bytes-per-row cannot be used with {flag(key)}. "
            f"It stands for --transform ekfac --proj-dim {8 * budget} --store-dtype int1."
        )
    return preset


def _output_of_data(options: CollectOptions) -> str:
    if options.like is not None or options.gradient.store_dtype not in LOW_BIT_FORMATS:
        return options.out or ("train.npy" if options.like is None else "target.npy")
    if options.out and options.out.lower().endswith(".npy"):
        note(f"{options.out} will hold float32 numbers. Only a folder, such as --out train, keeps the rows small.")
    return options.out or "train"


def _check_sets(options: CollectOptions, user_options: Mapping[str, Any]) -> None:
    if options.data is None and (options.like is None or options.target is None):
        raise GradattrError("--data is missing: give the file or hub data set whose rows are to be collected.")
    check_options_apply(COLLECT_RULES, user_options, flatten(options))
    if options.data is None and {"out", "target_out"} <= user_options.keys():
        raise GradattrError(
            "--out and --target-out both name the store of --target, since there is no --data. Give one."
        )
