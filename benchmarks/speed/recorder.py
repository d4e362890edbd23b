"""The Recorder's share of a Trainer's time, for LoRA on every linear layer. Its own methods are timed directly."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import gradattr
from benchmarks.support.models import DEVICE, MODEL, arguments, chat_rows, load, now
from gradattr.training.recording.callback import _TrainerWatcher

recording_seconds: list[float] = []


def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    """Add the time of each call to the recording time, or subtract it if `sign` is -1."""

    def call(*args: Any, **kwargs: Any) -> Any:
        start = now()
        result = function(*args, **kwargs)
        recording_seconds.append(sign * (now() - start))
        return result

    return call


def time_the_recorder() -> None:
    """Time the Recorder's events, and its wrappers around the Trainer's methods without those methods themselves."""
    for name, method in list(vars(gradattr.Recorder).items()):
        if name.startswith("on_"):
            setattr(gradattr.Recorder, name, timed(method))
    wrap = _TrainerWatcher._wrap

    def timed_wrap(watcher: _TrainerWatcher, name: str, wrapper: Callable[..., Any]) -> None:
        wrap(watcher, name, timed(lambda original, *args, **kwargs: wrapper(timed(original, -1), *args, **kwargs)))

    _TrainerWatcher._wrap = timed_wrap


if __name__ == "__main__":
    args = arguments(__doc__, rows=48).parse_args()
    time_the_recorder()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    linear_layers = tuple(f"{name}_proj" for name in (*"qkvo", "gate", "up", "down"))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "use_cpu": DEVICE.type == "cpu"}
        trainer = Trainer(
            load(8, linear_layers),
            TrainingArguments(folder, save_strategy="no", report_to="none", **settings),
            DataCollatorForSeq2Seq(tokenizer),
            chat_rows(args.data, args.rows, longest=160),
            processing_class=tokenizer,
            callbacks=[gradattr.Recorder()],
        )
        start = now()
        steps = trainer.train().global_step
        seconds, size = now() - start, sum(path.stat().st_size for path in Path(folder).rglob("*"))
    recording = sum(recording_seconds)
    print(f"Recording took {recording:.2f} of {seconds:.1f} s ({recording / seconds:.1%}) in {steps} steps,")
    print(f"and {size / 1e6:.0f} MB.")
