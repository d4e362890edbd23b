"""Scores from plain autograd and float64 numpy."""

import json

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.exact import exact_rows


def gradients(model, rows):
    return exact_rows(model, rows).astype(np.float64)


def products(train, targets, metric="cosine"):
    if metric == "cosine":
        train, targets = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (train, targets))
    return train @ targets.T


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Run:
    """Two checkpoints of a LoRA run made by hand, laid out as a Trainer leaves them."""

    RATES = (0.03, 0.01)

    def __init__(self, folder, model, rows):
        self.folder, self.base, self.moments = folder, model.name_or_path, []
        weights = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW([{"params": weights}, {"params": []}], lr=0.01)
        for step in (1, 2):
            model(input_ids=(ids := torch.tensor([rows[step]["input_ids"]])), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.save_pretrained(place := folder / f"checkpoint-{step}")
            torch.save(optimizer.state_dict(), place / "optimizer.pt")
            log = [{"step": step, "learning_rate": self.RATES[step - 1]}]
            (place / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
            self.moments.append(
                [
                    torch.cat([optimizer.state[p][key].flatten() for p in weights]).double().numpy()
                    for key in ("exp_avg", "exp_avg_sq")
                ]
            )

    def scores(self, rows, targets, transform, metric="cosine", weights=RATES):
        each = []
        for step, (m, v) in enumerate(self.moments, 1):
            base = AutoModelForCausalLM.from_pretrained(self.base)
            model = PeftModel.from_pretrained(base, self.folder / f"checkpoint-{step}", is_trainable=True).eval()
            g, q = gradients(model, rows), gradients(model, targets)
            if transform == "adam":
                first = (0.9 * m + 0.1 * g) / (1 - 0.9 ** (step + 1))
                g = first / (np.sqrt((0.999 * v + 0.001 * g**2) / (1 - 0.999 ** (step + 1))) + 1e-8)
            elif transform == "rms":
                g, q = (side / (np.sqrt(v / (1 - 0.999**step)) + 1e-8) for side in (g, q))
            each.append(products(g, q, metric))
        return np.average(each, axis=0, weights=weights)
