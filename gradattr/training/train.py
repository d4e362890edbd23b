"""Runs `gradattr train` on one rank: reads the data, finds the checkpoint to resume from, and starts the loop."""

import dataclasses
import importlib.util
import io
import json
from contextlib import ExitStack, nullcontext, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from gradattr.config.collect import BETA
from gradattr.config.declare import as_flags, flatten, non_default_options
from gradattr.config.train import TrainOptions
from gradattr.data import Examples, open_rows, tokenize
from gradattr.errors import GradattrError
from gradattr.models import load_config, load_tokenizer, resolve_names
from gradattr.models.adapters import saved_vocabulary
from gradattr.models.distributed.ranks import Ranks
from gradattr.models.distributed.tensor_parallel import check_plan
from gradattr.models.distributed.zero import check_zero, restore_after_deepspeed
from gradattr.models.fingerprint import files_identity
from gradattr.models.load import default_dtype
from gradattr.training.checkpoints import CHECKPOINT, checkpoints
from gradattr.training.loop import Loop, training_context
from gradattr.training.metrics import MetricsLogger
from gradattr.training.optimizer import TorchEngine
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train_folder import LAST, TrainingFolder, prune_checkpoints
from gradattr.training.trainable_model import build_model
from gradattr.training.zero import ZeroEngine
from gradattr.training.zero_config import disables_dtype, zero_config
from gradattr.utils.console import format_count, note
from gradattr.utils.files import read_record

# Fields of TrainOptions that are stored in a run's settings under their own names.
_STORED_OPTIONS = (
    *("from_scratch", "modules_to_save", "fraction", "holdout", "seed", "batch_size"),
    *("lora_dropout", "residual_dropout", "dropout_by_depth"),
)
# DeepSpeed can load its shards only if these keys, and the number of ranks, are unchanged.
_ZERO_LAYOUT_KEYS = ("stage", "round_robin_gradients", "parameter_alignment", "sub_group_size")


def run(options: TrainOptions, ranks: Ranks) -> list[Path]:
    """Train, or resume training, and return the checkpoints in the output folder. Every rank must call this."""
    check_extras_installed(options)
    out = Path(str(options.out))
    folder = TrainingFolder(out)
    with ExitStack() as stack:
        if ranks.first:
            stack.enter_context(folder.claimed())
        stack.enter_context(training_context(ranks.device))
        stack.enter_context(torch.enable_grad())
        if ranks.mode == "zero":
            stack.enter_context(restore_after_deepspeed())
        options = with_default_dtype(options, ranks.device)

        # Every rank would print the same notes about the data.
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):
            examples, tokenizer, config = _read_data(options)
            schedule = BatchSchedule(stack.enter_context(examples), options)
            zero = None
            if ranks.mode == "tp":
                check_plan(config, ranks.count)
            elif ranks.mode == "zero":
                passes = schedule.passes(options.batch_size, ranks.count)
                zero = zero_config(options, ranks.count, passes, config.hidden_size)
                check_zero(zero, ranks.device)

        settings = run_settings(options, examples, zero, ranks.count)
        settings["identity"] = ranks.run_on_first(
            lambda: files_identity(options.loading, weights=True, from_scratch=options.from_scratch)
        )
        checkpoint = None if options.output.overwrite else folder.resume_point(settings)
        is_finished = checkpoint is not None and read_record(checkpoint / CHECKPOINT)["step"] >= schedule.steps
        ranks.wait()  # every rank has read the folder before it changes

        if not is_finished:
            try:
                _train(options, ranks, folder, schedule, tokenizer, settings, zero, checkpoint, stack)
            except KeyboardInterrupt:
                if saved := checkpoints(out):
                    change = " without --overwrite" if options.output.overwrite else ""
                    note(f"Stopping. To resume from {saved[-1]}, run the command again{change}.")
                raise
        elif ranks.first:
            prune_checkpoints(out, options.output.keep)
            note(f"{out} is already finished, at step {schedule.steps}.")
        ranks.wait()
        return checkpoints(out)


def _train(
    options: TrainOptions,
    ranks: Ranks,
    folder: TrainingFolder,
    schedule: BatchSchedule,
    tokenizer: Any,
    settings: dict[str, Any],
    zero: dict[str, Any] | None,
    checkpoint: Path | None,
    cleanup: ExitStack,
) -> None:
    """Build the model and its engine, and take the steps after `checkpoint`. `zero` is DeepSpeed's configuration."""
    out = folder.folder
    model = build_model(options, ranks, checkpoint)
    ranks.wait()  # loading may take longer on some ranks than a collective operation will wait
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    make_engine = TorchEngine if zero is None else partial(ZeroEngine, config=zero, cleanup=cleanup)
    loop = Loop(options, schedule, model, ranks, make_engine)
    done = 0
    if checkpoint is not None:
        state = read_record(checkpoint / CHECKPOINT)
        done = state["step"]
        loop.engine.load(checkpoint, state["engine"])
    ranks.wait()
    if not ranks.first:
        loop.run(out, settings, tokenizer, done=done)
        return

    devices = f"{format_count(ranks.count, 'rank')} ({ranks.mode}, {ranks.device.type})" if ranks.mode else ranks.device
    rows = f"{len(schedule.rows):,} of {format_count(len(schedule.examples), 'row')}"
    resuming = f" Resuming from {checkpoint}." if checkpoint else ""
    note(
        f"Training {format_count(trainable_count, 'parameter')} on {rows} "
        f"for {format_count(schedule.steps, 'step')}, on {devices}.{resuming}"
    )
    with MetricsLogger(folder, options.output, settings, schedule, done) as logger:
        loop.run(out, settings, tokenizer, done=done, report=logger.log)

    flags: dict[str, Any] = {"adapter" if options.trains_adapter else "model": checkpoints(out)[-1]}
    if settings["quantize"]:
        flags["quantize"] = settings["quantize"]
    flags |= non_default_options(options.tokens)
    note(f"Trained. To use the last checkpoint: gradattr collect {as_flags(flags)} --transform auto ...")


def resolved(options: TrainOptions) -> TrainOptions:
    """Return the options with the model and the adapter told apart, and local folders as absolute paths.

    Checkpoints store these names, so they must not depend on the working directory.
    """
    loading = resolve_names(options.loading)
    out = Path(str(options.out)).resolve()
    names = {"model": loading.model, "adapter": loading.adapter}
    for key, name in names.items():
        if name is None or not Path(name).is_dir():
            continue
        path = Path(name).resolve()
        if path.parent == out and (path.name.startswith("checkpoint-") or path.name == LAST):
            raise GradattrError(
                f"--{key} is a checkpoint in --out. To resume, repeat the first command. "
                "To start a new run from this checkpoint, give another --out."
            )
        names[key] = str(path)
    return dataclasses.replace(options, loading=dataclasses.replace(loading, **names))


def check_extras_installed(options: TrainOptions) -> None:
    """Raise if an option needs an optional package that is not installed."""
    for is_used, option, package, extra in (
        (options.optim.optimizer == "adamw-8bit", "--optimizer adamw-8bit", "bitsandbytes", "bitsandbytes"),
        (options.fp8, "--fp8", "torchao", "fp8"),
        (options.output.wandb, "--wandb", "wandb", "wandb"),
    ):
        if is_used and importlib.util.find_spec(package) is None:
            raise GradattrError(f"{option} needs {package}: pip install 'gradattr[{extra}]'")


def with_default_dtype(options: TrainOptions, device: torch.device) -> TrainOptions:
    """Fill in --dtype on CUDA. An existing run keeps its precision, and a new run takes the model's."""
    if options.loading.dtype is not None or device.type != "cuda":
        return options
    saved = checkpoints(Path(str(options.out)))
    if saved and not options.output.overwrite:
        dtype = read_record(saved[-1] / CHECKPOINT)["settings"]["dtype"]
    else:
        dtype = default_dtype(options.loading)
        if options.deepspeed and disables_dtype(options, dtype):
            dtype = "float32"
    return dataclasses.replace(options, loading=dataclasses.replace(options.loading, dtype=dtype))


def _read_data(options: TrainOptions) -> tuple[Examples, Any, Any]:
    """Return the tokenized rows, the tokenizer and the model's configuration."""
    rows = open_rows(options.data, options.rows)
    config = load_config(options.loading).get_text_config()
    tokenizer = load_tokenizer(options.loading)
    vocabulary = saved_vocabulary(options.loading.adapter) or config.vocab_size
    context = getattr(config, "max_position_embeddings", None)
    return tokenize(rows, tokenizer, options.tokens, vocabulary=vocabulary, context=context), tokenizer, config


def run_settings(options: TrainOptions, examples: Examples, zero: dict[str, Any] | None, ranks: int) -> dict[str, Any]:
    """Return, as JSON values, everything that decides the trained weights and so must not change on resuming.

    The data is identified by its tokens, so its file may move.
    """
    loading = options.loading
    settings: dict[str, Any] = {
        "model": loading.model,
        "adapter": loading.adapter,
        "dtype": loading.dtype or "float32",
        "quantize": loading.quantize,
        "fp8": options.fp8 or None,  # None, as in runs that were stored without this key
        "rope_scaling": loading.rope_scaling,
        "revision": loading.revision,
        "params": "lora" if options.trains_adapter else "full",
        "steps": options.steps,
        "epochs": None if options.steps else options.epochs or 1,
        **{key: getattr(options, key) for key in _STORED_OPTIONS},
        **flatten(options.lora),
        **flatten(options.optim),
        "objective": None,  # None means cross-entropy, as in runs that were stored without this key
        "beta": None,
        "data": {"rows": len(examples), "digest": xxhash.xxh3_128_hexdigest(examples.hashes.tobytes())},
        "zero": None,
    }
    if options.objective == "dpo":
        settings |= {"objective": "dpo", "beta": options.beta or BETA}
    if zero:
        layout = {key: value for key, value in zero["zero_optimization"].items() if key in _ZERO_LAYOUT_KEYS}
        settings["zero"] = {"ranks": ranks, **layout}
    return json.loads(json.dumps(settings))
