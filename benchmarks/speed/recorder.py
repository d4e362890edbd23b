"""The Recorder's share of a Trainer's time, for LoRA on every linear layer. Its hooks and events are timed directly."""

import tempfile
from functools import wraps
from pathlib import Path

from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import gradattr
from benchmarks.support.models import DEVICE, MODEL, arguments, chat_rows, load, now

spent = []


def timed(method):
    @wraps(method)
    def call(*args, **kwargs):
        start = now()
        method(*args, **kwargs)
        spent.append(now() - start)

    return call


if __name__ == "__main__":
    args = arguments(__doc__, rows=48).parse_args()
    for name, method in list(vars(gradattr.Recorder).items()):
        if name.startswith(("on_", "_see")):
            setattr(gradattr.Recorder, name, timed(method))
    tokenizer, linear = (
        AutoTokenizer.from_pretrained(MODEL),
        [f"{item}_proj" for item in (*"qkvo", "gate", "up", "down")],
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "use_cpu": DEVICE.type == "cpu"}
        trainer = Trainer(
            load(8, tuple(linear)),
            TrainingArguments(folder, save_strategy="no", report_to="none", **settings),
            DataCollatorForSeq2Seq(tokenizer),
            chat_rows(args.data, args.rows, longest=160),
            processing_class=tokenizer,
            callbacks=[gradattr.Recorder()],
        )
        start = now()
        steps = trainer.train().global_step
        seconds, size = now() - start, sum(path.stat().st_size for path in Path(folder).rglob("*"))
    print(f"Recording took {sum(spent):.2f} of {seconds:.1f} s ({sum(spent) / seconds:.1%}) in {steps} steps,")
    print(f"and {size / 1e6:.0f} MB.")
