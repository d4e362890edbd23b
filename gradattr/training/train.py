"""One run on one rank, from checked options to the last checkpoint."""

import dataclasses
import io
import json
from contextlib import ExitStack, nullcontext, redirect_stderr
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
from gradattr.models.fingerprint import files_identity
from gradattr.models.load import default_dtype
from gradattr.models.ranks import Ranks
from gradattr.models.tensor_parallel import check_plan
from gradattr.models.zero import check_zero, restore_after_deepspeed
from gradattr.training.checkpoints import CHECKPOINT, checkpoints
from gradattr.training.loop import Loop, training_context
from gradattr.training.metrics import FlopCounts, reporter, require_loggers
from gradattr.training.optimizer import TorchEngine, require_optimizer
from gradattr.training.record.recorder import recorder_for
from gradattr.training.schedule import BatchSchedule
from gradattr.training.train_folder import LAST, ROWS, TrainingFolder, prune_checkpoints
from gradattr.training.trainable_model import build_model, weights_writer
from gradattr.training.zero import ZeroEngine, rules_out, zero_config
from gradattr.utils.console import format_count, note
from gradattr.utils.files import read_record
from gradattr.version import __version__

_OWN_SETTINGS = (
    *("from_scratch", "modules_to_save", "fraction", "holdout", "seed", "batch_size"),
    *("lora_dropout", "residual_dropout", "dropout_by_depth"),
)


def run(options: TrainOptions, ranks: Ranks) -> list[Path]:
    require_optimizer(options.optim)
    require_loggers(options.output)
    out = Path(str(options.out))
    folder = TrainingFolder(out)
    with ExitStack() as stack:
        if ranks.first:
            stack.enter_context(folder.claimed())
        stack.enter_context(training_context(ranks.device, folder))
        stack.enter_context(torch.enable_grad())
        if ranks.mode == "zero":
            stack.enter_context(restore_after_deepspeed())
        options = with_precision(options, ranks.device)
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):  # every rank would say the same
            examples, tokenizer, config = read_data(options)
            plan = BatchSchedule(stack.enter_context(examples), options)
            zero = _check_mode(options, ranks, plan, config)
        settings = settings_of(options, examples, zero, ranks.count)
        settings["identity"] = ranks.run_on_first(
            lambda: files_identity(options.loading, weights=True, from_scratch=options.from_scratch)
        )
        checkpoint = None if options.output.overwrite else folder.resume_point(settings)
        saved = read_record(checkpoint / CHECKPOINT) if checkpoint else {"step": 0}
        ranks.wait()  # all have looked at the folder before it changes
        if saved["step"] < plan.steps:
            try:
                _train(options, ranks, folder, plan, tokenizer, settings, zero, checkpoint, saved, stack)
            except KeyboardInterrupt:
                if found := checkpoints(out):
                    how = "without --overwrite" if options.output.overwrite else "as it is"
                    note(f"Stopping. To go on from {found[-1]}, rerun its command {how}.")
                raise
        elif ranks.first:
            prune_checkpoints(out, options.output.keep)
            note(f"{out} is already finished, at step {plan.steps}.")
        ranks.wait()
        return checkpoints(out)


def _check_mode(options: TrainOptions, ranks: Ranks, plan: BatchSchedule, config: Any) -> dict[str, Any] | None:
    """Refuse a mode that cannot work. For ZeRO, give DeepSpeed's configuration."""
    if ranks.mode == "tp":
        check_plan(config, ranks.count)
    if ranks.mode != "zero":
        return None
    zero = zero_config(options, ranks.count, plan.passes(options.batch_size, ranks.count), config.hidden_size)
    check_zero(zero, ranks.device)
    return zero


def _train(
    options: TrainOptions,
    ranks: Ranks,
    folder: TrainingFolder,
    plan: BatchSchedule,
    tokenizer: Any,
    settings: dict[str, Any],
    zero: dict[str, Any] | None,
    checkpoint: Path | None,
    saved: dict[str, Any],
    cleanup: ExitStack,
) -> None:
    out = folder.folder
    model = build_model(options, ranks, checkpoint)
    ranks.wait()  # for the slowest disk
    work = FlopCounts.of(model)
    write_weights = weights_writer(model, tokenizer, options, ranks)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    engine = TorchEngine(model, options, ranks) if zero is None else ZeroEngine(model, options, ranks, zero, cleanup)
    if checkpoint is not None:
        engine.load(checkpoint, saved["engine"])
    ranks.wait()
    recorder = recorder_for(options, out, model, None if zero else engine.optimizer, ranks, plan.steps, saved["step"])
    loop = Loop(options, settings, plan, model, write_weights, engine, ranks, work, recorder, tokenizer=tokenizer)
    if not ranks.first:
        loop.run(out, saved["step"], lambda step, metrics: None)
        return

    def begin() -> None:
        if checkpoint is None:
            record = {"gradattr": __version__, "settings": settings, "data": plan.examples.record()}
            folder.write_record(record)
            folder.clear()
            folder.write_record({"train": plan.rows.tolist(), "holdout": plan.holdout.tolist()}, ROWS)

    spread = f"{format_count(ranks.count, 'rank')} ({ranks.mode}, {ranks.device.type})" if ranks.mode else ranks.device
    note(
        f"Training {format_count(trained, 'parameter')} on {len(plan.rows):,} of {format_count(len(plan.examples), 'row')} for "
        f"{format_count(plan.steps, 'step')}, on {spread}." + (f" Resuming from {checkpoint}." if checkpoint else "")
    )
    with reporter(folder, options.output, settings, saved["step"], plan.steps, begin) as report:
        loop.run(out, saved["step"], report)
    use: dict[str, Any] = {"adapter" if options.trains_adapter else "model": checkpoints(out)[-1]}
    use |= ({"quantize": settings["quantize"]} if settings["quantize"] else {}) | non_default_options(options.tokens)
    note(f"Trained. To use the last checkpoint: gradattr collect {as_flags(use)} --transform auto ...")


def resolved(options: TrainOptions) -> TrainOptions:
    """With model and adapter told apart, and folders by full path, since checkpoints record them."""
    loading = resolve_names(options.loading)
    out = Path(str(options.out)).resolve()
    names = {"model": loading.model, "adapter": loading.adapter}
    for key, name in names.items():
        if name is not None and Path(name).is_dir():
            names[key] = str(path := Path(name).resolve())
            if path.parent == out and (path.name.startswith("checkpoint-") or path.name == LAST):
                raise GradattrError(
                    f"--{key} is a checkpoint in --out. To resume, repeat the first command; "
                    "to train on from this checkpoint, give another --out."
                )
    return dataclasses.replace(options, loading=dataclasses.replace(loading, **names))


def with_precision(options: TrainOptions, device: torch.device) -> TrainOptions:
    """On CUDA and without --dtype, a run that exists keeps its precision, and a new one takes the model's own."""
    if options.loading.dtype is not None or device.type != "cuda":
        return options
    if (found := checkpoints(Path(str(options.out)))) and not options.output.overwrite:
        dtype = read_record(found[-1] / CHECKPOINT)["settings"]["dtype"]
    else:
        dtype = default_dtype(options.loading)
        if options.deepspeed and rules_out(options, dtype):
            dtype = "float32"
    return dataclasses.replace(options, loading=dataclasses.replace(options.loading, dtype=dtype))


def read_data(options: TrainOptions) -> tuple[Examples, Any, Any]:
    """The tokenized rows, the tokenizer and the model's configuration."""
    rows = open_rows(options.data, options.rows)
    config = load_config(options.loading).get_text_config()
    tokenizer = load_tokenizer(options.loading)
    vocabulary = saved_vocabulary(options.loading.adapter) or config.vocab_size
    context = getattr(config, "max_position_embeddings", None)
    return tokenize(rows, tokenizer, options.tokens, vocabulary=vocabulary, context=context), tokenizer, config


def settings_of(options: TrainOptions, examples: Examples, zero: dict[str, Any] | None, ranks: int) -> dict[str, Any]:
    """What decides the weights, and so must not change on resuming. The data counts by its tokens, not its place."""
    loading = options.loading
    settings = {"model": loading.model, "adapter": loading.adapter, "dtype": loading.dtype or "float32"}
    settings |= {"quantize": loading.quantize, "rope_scaling": loading.rope_scaling, "revision": loading.revision}
    settings |= {"params": "lora" if options.trains_adapter else "full"}
    settings |= {"steps": options.steps, "epochs": None if options.steps else options.epochs or 1}
    settings |= {key: getattr(options, key) for key in _OWN_SETTINGS} | flatten(options.lora) | flatten(options.optim)
    is_dpo = options.objective == "dpo"  # otherwise None, which is how earlier releases' runs read
    settings |= {"objective": "dpo" if is_dpo else None, "beta": options.beta or BETA if is_dpo else None}
    settings["data"] = {"rows": len(examples), "digest": xxhash.xxh3_128_hexdigest(examples.hashes.tobytes())}
    # DeepSpeed reads its shards back only into the layout that wrote them.
    layout = ("stage", "round_robin_gradients", "parameter_alignment", "sub_group_size")
    settings["zero"] = zero and {"ranks": ranks} | {k: v for k, v in zero["zero_optimization"].items() if k in layout}
    return json.loads(json.dumps(settings))
