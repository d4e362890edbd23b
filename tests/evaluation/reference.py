"""Training, losses and baselines in plain torch and Python, a row at a time."""

import math
import re

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def has_loss(row):
    return any(label != -100 for label in row["labels"][1:])


def loss_of(model, row):
    return model(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss


def losses(model, rows):
    with torch.no_grad():
        return np.array([loss_of(model, row).item() if has_loss(row) else np.nan for row in rows])


def retrained(setting, chosen, seed=0, zero_weight=False):
    model, rows, size = AutoModelForCausalLM.from_pretrained(setting["model"]), setting["data"], setting["batch_size"]
    weights = [weight for name, weight in model.named_parameters() if re.search(setting["params"], name)]
    usable = np.array([at for at, row in enumerate(rows) if has_loss(row)])
    batches = []
    for epoch in range(setting["epochs"]):
        order = list(usable[np.random.RandomState([seed, epoch + 1]).permutation(len(usable))])
        order = order if zero_weight else [at for at in order if at in chosen]
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    optimizer = torch.optim.Adam(weights)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = setting["lr"] * (1 - step / len(batches))
        model.zero_grad()
        (sum(loss_of(model, rows[at]) * (at in chosen) for at in batch) / len(batch)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return model


def hidden_cosines(model, rows, targets):
    def unit(row):
        with torch.no_grad():
            states = model.model(input_ids=torch.tensor([row["input_ids"]])).last_hidden_state[0].numpy()
        if not has_loss(row):
            return np.zeros(states.shape[1])
        mean = states[1:][np.array(row["labels"][1:]) != -100].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return np.array([unit(row) for row in rows]) @ np.array([unit(row) for row in targets]).T


def bm25(rows, targets):
    documents = [row["input_ids"] for row in rows]
    usual = sum(map(len, documents)) / len(documents)

    def term(token, document):
        holding, count = sum(token in other for other in documents), document.count(token)
        rarity = math.log(1 + (len(documents) - holding + 0.5) / (holding + 0.5))
        return rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(document) / usual))

    return np.array([[sum(term(t, document) for t in row["input_ids"]) for row in targets] for document in documents])


def gradients(model, rows, pattern):
    weights = {name: weight for name, weight in model.named_parameters() if re.search(pattern, name)}
    found = [torch.autograd.grad(loss_of(model, row), list(weights.values())) for row in rows]
    return np.array([torch.cat([part.flatten() for part in parts]).numpy() for parts in found], dtype=np.float64)


def units(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
