"""The recursion of --unroll with dense float64 matrices, from what a plain callback saw of the run."""

import copy

import numpy as np
import torch
from torch.func import functional_call, jacfwd
from transformers import TrainerCallback


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


class Steps(TrainerCallback):
    """Keeps each step's weights, Adam's denominator, and the optimizer's settings for every weight."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append({"weights": flat(trained(model).values())})

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
        weights, step = list(trained(model).values()), self.steps[-1]
        for key in ("lr", "weight_decay"):
            step[key] = flat(torch.full(weight.shape, groups[weight][key], dtype=torch.float64) for weight in weights)
        step["group"], step["denominator"] = optimizer.param_groups[0].copy(), 1.0
        if "betas" in step["group"]:
            count = float(optimizer.state[weights[0]]["step"])
            second = flat(optimizer.state[weight]["exp_avg_sq"] for weight in weights)
            step["denominator"] = (second / (1 - step["group"]["betas"][1] ** count)).sqrt() + 1e-8


class Dense:
    """A float64 copy of a model, as a function of its flattened trained weights."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).double().eval()
        self.model.set_attn_implementation("eager")
        self.shapes = {name: weight.shape for name, weight in trained(self.model).items()}
        self.final = flat(trained(self.model).values())

    def logits(self, weights, row):
        """Returns the logits that predict a label, and those labels."""
        parts = weights.split([shape.numel() for shape in self.shapes.values()])
        named = {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}
        logits = functional_call(self.model, named, (torch.tensor([row["input_ids"]]),)).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        return logits[labels != -100], labels[labels != -100]

    def derivatives(self, weights, row, smoothing=0.0):
        """Returns each token's loss, its gradient, and its Gauss-Newton matrix."""
        logits, labels = self.logits(weights, row)
        jacobian, probs = jacfwd(lambda w: self.logits(w, row)[0])(weights).detach(), logits.detach().softmax(-1)
        wanted = (1 - smoothing) * torch.eye(probs.shape[1], dtype=torch.float64)[labels] + smoothing / probs.shape[1]
        hessians = torch.diag_embed(probs) - probs[:, :, None] * probs[:, None]
        gradients = torch.einsum("nv,nvp->np", probs - wanted, jacobian)
        return -(wanted * probs.log()).sum(1), gradients, jacobian.mT @ hessians @ jacobian

    def gradient(self, row):
        return self.derivatives(self.final, row)[1].mean(0)


def step_matrix(step, number, is_decoupled):
    """Returns the Jacobian of one update, from (weights, momentum, clipped gradient) to (weights, momentum)."""
    group, size = step["group"], len(step["weights"])

    def update(inputs):
        weights, momentum, gradient = inputs.split(size)
        if is_decoupled:
            weights = weights * (1 - step["lr"] * step["weight_decay"])
        else:
            gradient = gradient + step["weight_decay"] * weights
        if "betas" in group:
            beta = group["betas"][0]
            momentum = beta * momentum + (1 - beta) * gradient
            change = momentum / (1 - beta**number) / step["denominator"]
        else:
            momentum = group["momentum"] * momentum + (1 - group["dampening"] * (number > 1)) * gradient
            change = gradient + group["momentum"] * momentum if group["nesterov"] else momentum
        return torch.cat([weights - step["lr"] * change, momentum])

    return jacfwd(update)(torch.zeros(3 * size, dtype=torch.float64))


def unrolled(steps, clips, step_loss, target_gradients, is_decoupled=True):
    """Returns the [tokens, targets] scores of each row. `step_loss(number, weights)` gives the step's Gauss-Newton
    matrix, and for each row the change of the step's gradient when each of its tokens is masked."""
    size = target_gradients.shape[1]
    adjoint, scores = torch.cat([target_gradients, torch.zeros_like(target_gradients)], 1), {}
    for number in range(len(steps), 0, -1):
        # The denominators of Adam's first four updates are replaced by that of the fifth.
        step = steps[number - 1] | {"denominator": steps[max(number, min(5, len(steps))) - 1]["denominator"]}
        adjoint, by_gradient = (adjoint @ step_matrix(step, number, is_decoupled)).split([2 * size, size], 1)
        by_gradient = by_gradient * clips.get(number, 1.0)
        curvature, changes = step_loss(number, step["weights"])
        for row, change in changes.items():
            scores[row] = scores.get(row, 0) + (change @ by_gradient.T).numpy()
        # The correction stops where the adjoint is shortest, in the norm that the step sizes define.
        root = (step["lr"] / step["denominator"]).sqrt()
        for row, correction in zip(adjoint[:, :size], by_gradient @ curvature, strict=True):
            column = (root * correction)[:, None]
            fraction = torch.linalg.lstsq(column, -root * row).solution.clamp(0, 1) if column.any() else 1
            row += fraction * correction
    return [scores[row] for row in sorted(scores)]


def token_mean_loss(dense, rows, seen, smoothing=0.0):
    """A Trainer's loss. Masking a token takes its gradient out of the step's mean."""

    def step_loss(number, weights):
        by_row = {row: dense.derivatives(weights, rows[row], smoothing) for row in seen[number]}
        gradients = torch.cat([item[1] for item in by_row.values()])
        changes = {row: (gradients.mean(0) - item[1]) / len(gradients) for row, item in by_row.items()}
        return torch.cat([item[2] for item in by_row.values()]).mean(0), changes

    return step_loss


def assert_close(found, expected, tolerance=2e-4):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error <= tolerance, error
