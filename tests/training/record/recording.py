"""Recorded runs, and plain SGD on what their record says, which must lead to the weights that the trainer reached."""

import copy

import torch
from torch.nn.functional import cross_entropy, logsigmoid, pad
from transformers import Trainer, TrainingArguments

import gradattr
from gradattr.training.record.run_record import RunRecord

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.9, "warmup_steps": 1}


def settings(out, **changes):
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "use_cpu": True, "bf16": False}
    usual |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    return usual | SGD | changes | {"output_dir": str(out)}


def padded(rows, *, left=False, mask=True):
    width = max(len(row["input_ids"]) for row in rows)

    def column(lines, filler):
        sides = [(width - len(line), 0) if left else (0, width - len(line)) for line in lines]
        return torch.stack([pad(torch.tensor(x), side, value=filler) for x, side in zip(lines, sides, strict=True)])

    batch = {"input_ids": column([row["input_ids"] for row in rows], 2)}
    batch["labels"] = column([[-100, *row["labels"][1:]] for row in rows], -100)
    return batch | ({"attention_mask": column([[1] * len(row["labels"]) for row in rows], 0)} if mask else {})


def recorded_trainer(model, rows, out, *, collator=padded, kind=Trainer, callbacks=(), record=True, **changes):
    callbacks = [*callbacks, gradattr.Recorder(2)] if record else list(callbacks)
    return kind(model, TrainingArguments(**settings(out, **changes)), collator, rows, callbacks=callbacks)


def summed_loss(model, sequence):
    ids, labels = torch.tensor(sequence.ids), torch.tensor(sequence.labels)
    return cross_entropy(model(input_ids=ids[None]).logits[0, :-1], labels[1:], reduction="sum")


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def sgd_from_record(model, run, reference=None):
    """Trains `model` one unpadded example at a time."""
    record = RunRecord(run)
    for step in record.steps(record.step_count()):
        total = 0
        for sequences, weight in step.examples:
            if len(sequences) == 2:
                chosen, rejected = (
                    summed_loss(reference, side).detach() - summed_loss(model, side) for side in sequences
                )
                total = total - weight * logsigmoid(record.loss["beta"] * (chosen - rejected))
            else:
                total = total + weight * summed_loss(model, sequences[0]) / sequences[0].labelled
        for weight, gradient in zip(trainable(model), torch.autograd.grad(total, trainable(model)), strict=True):
            weight.data -= step.rates[0] * step.clip * gradient * (not step.skipped)
    return model


def assert_record_explains(start, trained, run, reference=None, tolerance=1e-3):
    def flat(model):
        return torch.cat([weight.detach().flatten().cpu() for weight in trainable(model)])

    repeated = sgd_from_record(copy.deepcopy(start).eval(), run, reference)
    change = (flat(trained) - flat(start)).norm()
    assert change > 1e-3
    assert (flat(repeated) - flat(trained)).norm() < tolerance * change
