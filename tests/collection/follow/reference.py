"""A Trainer's run as a plain callback sees it, and the formula of --follow by autograd."""

import copy

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.exact import exact_rows, with_lora


def padded(rows, left=False):
    width = max(len(row["input_ids"]) for row in rows)

    def column(values, filler):
        gaps = [[filler] * (width - len(sequence)) for sequence in values]
        return torch.tensor(
            [gap + sequence if left else sequence + gap for sequence, gap in zip(values, gaps, strict=True)]
        )

    ids = [row["input_ids"] for row in rows]
    mask = column([[1] * len(sequence) for sequence in ids], 0)
    labels = column([[-100, *row["labels"][1:]] for row in rows], -100)
    return {"input_ids": column(ids, 2), "attention_mask": mask, "labels": labels}


def flat(tensors):
    return np.concatenate([tensor.detach().flatten().double().numpy() for tensor in tensors])


class Watcher(TrainerCallback):
    """By step: the weights before it, and its rate and Adam's denominator. `seen` is filled by the trainer."""

    def __init__(self):
        self.weights, self.rates, self.scales, self.seen = {}, {}, {}, {}
        self.clips, self.momentum = {}, 0.0

    def on_step_begin(self, args, state, control, model, **_):
        self.weights[state.global_step + 1] = copy.deepcopy(model.state_dict())

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        step, trained = state.global_step + 1, [weight for weight in model.parameters() if weight.requires_grad]
        self.rates[step], self.scales[step] = optimizer.param_groups[0]["lr"], 1.0
        if "exp_avg_sq" in optimizer.state.get(trained[0], ()):
            self.momentum = args.adam_beta1
            second = flat(optimizer.state[weight]["exp_avg_sq"] for weight in trained)
            self.scales[step] = np.sqrt(second / (1 - args.adam_beta2**step)) + args.adam_epsilon


class WatchedTrainer(Trainer):
    def _clip_grad_norm(self, model):
        norm = super()._clip_grad_norm(model)
        self.watcher.clips[self.state.global_step + 1] = min(1.0, self.args.max_grad_norm / (float(norm) + 1e-6))
        return norm

    def training_step(self, model, inputs, *more):
        self.watcher.seen.setdefault(self.state.global_step + 1, []).extend(inputs.pop("numbers"))
        return super().training_step(model, inputs, *more)


def arguments(out, **settings):
    shared = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.01, "use_cpu": True}
    shared |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    return shared | settings | {"output_dir": str(out)}


def train(model, rows, out, callbacks=(), *, resume=None, watcher=None, left=False, collator=None, **settings):
    def collate(batch):
        return (collator(batch) if collator else padded(batch, left)) | {"numbers": [row["number"] for row in batch]}

    watcher, rows = watcher or Watcher(), [row | {"number": number} for number, row in enumerate(rows)]
    args = TrainingArguments(**arguments(out, remove_unused_columns=False, **settings))
    trainer = WatchedTrainer(model, args, collate, rows, callbacks=[watcher, *callbacks])
    trainer.watcher = watcher
    trainer.train(resume_from_checkpoint=resume)
    return watcher


def adapted(folder, **settings):
    from transformers import AutoModelForCausalLM

    return with_lora(AutoModelForCausalLM.from_pretrained(folder), **settings)


def followed(model, watcher, rows, targets, snapshots):
    """`model` has the final weights, and `snapshots` are the steps before the last that have one."""
    last = max(watcher.rates)
    final, model = watcher.scales[last], copy.deepcopy(model).eval()
    of_targets, at_snapshot = exact_rows(model, targets) / np.sqrt(final), {last: exact_rows(model, rows)}
    for step in snapshots:
        model.load_state_dict(watcher.weights[step])
        at_snapshot[step] = exact_rows(model, rows)
    total = np.zeros(at_snapshot[last].shape)
    for step, numbers in watcher.seen.items():
        nearest = min(sorted(at_snapshot), key=lambda saved_step: abs(saved_step - step))
        scale = np.where(watcher.scales[nearest] > 1.001e-8, watcher.scales[nearest], final)
        beta = watcher.momentum
        rate = sum(watcher.rates[t] * (1 - beta) * beta ** (t - step) / (1 - beta**t) for t in range(step, last + 1))
        tokens = [sum(label != -100 for label in rows[number]["labels"][1:]) for number in numbers]
        for number, count in zip(numbers, tokens, strict=True):
            weight = rate * watcher.clips[step] * count / sum(tokens)
            total[number] += weight * at_snapshot[nearest][number] / scale
    return total * np.sqrt(final), of_targets
