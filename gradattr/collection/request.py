"""From the options of `collect` to the sets that are to be collected, and their stores. This needs no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations, product
from pathlib import Path
from typing import Any

from gradattr.collection.spec import GradientSpec, inherited_options, with_adapter_apart
from gradattr.config.collect import LOW_BIT_FORMATS, TRANSFORMS, CollectOptions
from gradattr.config.data import RowOptions
from gradattr.config.declare import flag, flatten, parse
from gradattr.config.recipes import with_recipe
from gradattr.config.rules import COLLECT_RULES, refuse_unused
from gradattr.data import SAMPLE_TARGET, SAMPLE_TRAIN
from gradattr.errors import GradattrError
from gradattr.store import is_npy, read_existing_header, read_header, require_storable
from gradattr.store.array_record import names_used
from gradattr.store.directory import is_store_name
from gradattr.utils.console import note

SAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PLACES = ("model", "adapter", "tokenizer", "data", "optimizer_state", "like", "reference", "direction")


@dataclass(frozen=True)
class Job:
    """One set and its store."""

    data: Any
    rows: RowOptions
    out: str
    is_target: bool

    @property
    def prefix(self) -> str:
        """Of the flags that concern it."""
        return "target_" if self.is_target else ""


@dataclass(frozen=True)
class Request:
    options: CollectOptions
    spec: GradientSpec
    jobs: list[Job]

    def spec_of(self, job: Job, spec: GradientSpec) -> GradientSpec:
        """`spec` is this request's, perhaps at one of its checkpoints."""
        if not job.is_target:
            return spec
        return replace(spec.for_targets(self.options.target_differentiated), tokens=self.options.target_tokens)

    def holds_rows(self, job: Job) -> bool:
        """Whether the job is of training rows. Beside --like, --data means targets too."""
        return not job.is_target and self.options.like is None

    def settings(self, job: Job, spec: GradientSpec) -> dict[str, Any]:
        """The options that would collect this set alone, as its store keeps them: places in full, no live objects."""
        loading = self.options.loading if spec.checkpoints else spec.loading
        alone = replace(self.options, data=job.data, rows=job.rows, out=job.out, loading=loading)
        alone = replace(alone, tokens=spec.tokens, gradient=spec.gradient, checkpoints=spec.checkpoints)
        alone = replace(alone, differentiated=spec.objective, follow=spec.follow, optimizer_state=spec.optimizer_state)
        settings = {key: value for key, value in flatten(alone).items() if not key.startswith("target")}
        if TRANSFORMS[spec.gradient.transform].kept_once and not self.holds_rows(job):
            like = spec.like_header
            holder = like.settings.get("fit", spec.like_name) if like else self.jobs[0].out
            settings["fit"] = os.path.abspath(holder)
        for key in _PLACES:
            place = getattr(settings[key], "name_or_path", settings[key])
            local = isinstance(place, str) and os.path.exists(place)
            settings[key] = os.path.abspath(place) if local else place if isinstance(place, str) and place else None
        return {
            key: value for key, value in settings.items() if key not in ("loss_fn", "config", "dry_run", "overwrite")
        }


def read_request(values: Mapping[str, Any]) -> Request:
    if isinstance(outs := values.get("target_out"), (list, tuple)):
        values = {**values, "target_out": ",".join(map(os.fspath, outs))}
    given = with_recipe(CollectOptions, values)
    if "like" in given:
        given = with_adapter_apart(given)
        if given.get("transform") == "auto":  # the store has chosen
            del given["transform"]
        values = inherited_options(read_header(given["like"]), given) | given
    else:
        values = _with_sample(given)
    options = parse(CollectOptions, values | _preset(given))
    spec = GradientSpec.from_options(options, given)
    _require_sets(options, given)
    require_storable(options.gradient.store_dtype or "float16", options.gradient.projector)
    jobs = []
    if options.data is not None:
        jobs.append(Job(options.data, options.rows, _place_of_data(options), is_target=False))
    if options.target is not None:
        # With no other set, --out can only mean this one.
        only_out = options.out if options.data is None and "target_out" not in given else None
        sets = _target_sets(options.target, only_out or options.target_out)
        jobs += [Job(data, options.target_rows, out, is_target=True) for data, out in sets]
    _require_apart([Path(job.out) for job in jobs], spec)
    places = [Path(job.out).resolve() for job in jobs]
    for name in spec.stores:
        if Path(name).resolve() in places:
            raise GradattrError(f"--like {name} is also the output. Give another --out.")
    begun = {job.out: header for job in jobs if not options.overwrite and (header := read_existing_header(job.out))}
    return Request(options, replace(spec, stores={**begun, **spec.stores}), jobs)


def _target_sets(target: Any, out: str) -> list[tuple[Any, str]]:
    """Several files are one set, unless each is given a store."""
    outs = [os.path.expanduser(name.strip()) for name in out.split(",")]
    files = target.split(",") if isinstance(target, str) and not os.path.exists(target) else target
    if len(outs) == 1 or not isinstance(files, (list, tuple)) or len(files) == 1 or isinstance(files[0], Mapping):
        return [(target, out)]
    if len(files) != len(outs):
        raise GradattrError(
            f"--target has {len(files)} sets and --target-out {len(outs)} names. Give one, or one for each."
        )
    return [(own.strip() if isinstance(own, str) else own, name) for own, name in zip(files, outs, strict=True)]


def _require_apart(outs: list[Path], spec: GradientSpec) -> None:
    """Neither store may take a name that the other uses, such as that of a further dimension."""
    gradient = spec.gradient
    dims = gradient.proj_dim if gradient.features == "gradient" and gradient.projector != "none" else (0,)
    count = len(spec.checkpoints or ()) or 1
    for first, second in permutations(outs, 2):
        for path, other in product(names_used(first, dims, count), names_used(second, dims, count)):
            if _is_within(path, other, whole=is_npy(second)):
                raise GradattrError(f"Both sets would be written to {path}. Give another --out or --target-out.")


def _is_within(path: Path, other: Path, *, whole: bool) -> bool:
    """A store's folder may hold other things, under names that it does not use itself."""
    path, other = path.resolve(), other.resolve()
    if not path.is_relative_to(other):
        return False
    return whole or path == other or is_store_name(path.relative_to(other).parts[0])


def _with_sample(given: dict[str, Any]) -> dict[str, Any]:
    if given.keys() & {"model", "adapter", "checkpoints", "follow", "data", "config"}:
        return given
    note(f"No --model or --data was given, so this runs the bundled sample on {SAMPLE_MODEL}.")
    return {"model": SAMPLE_MODEL, "data": SAMPLE_TRAIN, "target": SAMPLE_TARGET} | given


def _preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a fixed budget, one bit on many dimensions has the least error. A seed keeps its rows, so this is fixed."""
    if (budget := given.get("bytes_per_row")) is None:
        return {}
    preset = {"transform": "ekfac", "proj_dim": (8 * budget,), "store_dtype": "int1"}
    for key in sorted(given.keys() & {*preset, "projector", "features", "like", "follow"}):
        raise GradattrError(
            f"--bytes-per-row cannot be used with {flag(key)}. "
            f"It stands for --transform ekfac --proj-dim {8 * budget} --store-dtype int1."
        )
    return preset


def _place_of_data(options: CollectOptions) -> str:
    if options.like is not None or options.gradient.store_dtype not in LOW_BIT_FORMATS:
        return options.out or ("train.npy" if options.like is None else "target.npy")
    if options.out and options.out.lower().endswith(".npy"):
        note(f"{options.out} will hold float32 numbers. Only a folder, such as --out train, keeps the rows small.")
    return options.out or "train"


def _require_sets(options: CollectOptions, given: Mapping[str, Any]) -> None:
    if options.data is None and (options.like is None or options.target is None):
        raise GradattrError("--data is missing: give the file or hub data set whose rows are to be collected.")
    refuse_unused(COLLECT_RULES, given, flatten(options))
    if options.data is None and {"out", "target_out"} <= given.keys():
        raise GradattrError(
            "--out and --target-out both name the store of --target, since there is no --data. Give one."
        )
