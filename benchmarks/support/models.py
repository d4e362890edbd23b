"""Rows, models and baselines that the benchmarks share. The baselines use no gradattr code."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FROZEN_PASS_TOKENS = 512
QV = ("q_proj", "v_proj")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def arguments(description: str, rows: int = 24) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="folder with gsm8k_train.jsonl, dolly_sample.json and mbpp.jsonl")
    parser.add_argument("--rows", type=int, default=rows)
    return parser


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def load(lora_rank: int | None = None, targets: tuple[str, ...] = QV, name: str = MODEL) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return (model if lora_rank is None else with_adapter(model, lora_rank, targets)).to(DEVICE).eval()


def with_adapter(model: torch.nn.Module, rank: int, targets: tuple[str, ...] = QV) -> torch.nn.Module:
    """Its B is not zero, as after some training."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=4 * rank, target_modules=list(targets)))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02 / rank**0.5)
    return model.eval()


def chat_rows(folder: Path, count: int, longest: int = 384) -> list[dict[str, list[int]]]:
    """Rows drawn in turn from GSM8K, Dolly and MBPP, through the chat template, with the loss on the reply."""

    def lines(name: str) -> list[dict[str, str]]:
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    dolly = json.loads((folder / "dolly_sample.json").read_text())
    sources = [
        [(row["question"], row["answer"]) for row in lines("gsm8k_train.jsonl")],
        [(f"{row['instruction']}\n\n{row['context']}".strip(), row["response"]) for row in dolly],
        [(row["text"], row["code"]) for row in lines("mbpp.jsonl")],
    ]
    for source in sources:
        random.Random(0).shuffle(source)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows: list[dict[str, list[int]]] = []
    while len(rows) < count:
        prompt, reply = sources[len(rows) % 3].pop()
        asked = [{"role": "user", "content": prompt}]
        start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
        # The template's closing newline carries no loss, so the baselines are not charged for it either.
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": reply}])["input_ids"][:-1]
        if len(ids) <= longest:
            rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    return rows


def padded(rows: list[dict[str, list[int]]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows' ids, padded on the right, and the label that each position predicts."""
    width = max(len(row["input_ids"]) for row in rows)
    ids = torch.tensor([row["input_ids"] + [0] * (width - len(row["input_ids"])) for row in rows], device=DEVICE)
    following = [row["labels"][1:] + [-100] * (width + 1 - len(row["labels"])) for row in rows]
    return ids, torch.tensor(following, device=DEVICE)


def summed_row_losses(model: torch.nn.Module, rows: list[dict[str, list[int]]]) -> torch.Tensor:
    ids, labels = padded(rows)
    keep = labels != -100
    logits = model.get_output_embeddings()(model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state[keep])
    weights = (keep / keep.sum(1, keepdim=True))[keep]
    return (cross_entropy(logits.float(), labels[keep], reduction="none") * weights).sum()


def run_frozen_pass(model: torch.nn.Module, rows: list[dict[str, list[int]]], tokens: int = FROZEN_PASS_TOKENS) -> None:
    """Forward and backward with every weight frozen, in length-sorted batches, with logits only where labelled."""
    model.requires_grad_(False)
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    waiting = sorted(rows, key=lambda row: -len(row["input_ids"]))
    while waiting:
        size = max(1, tokens // len(waiting[0]["input_ids"]))
        summed_row_losses(model, waiting[:size]).backward()
        del waiting[:size]
    hook.remove()


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The adapter's, if there is one, else all; only these are left needing a gradient."""
    every = dict(model.requires_grad_(False).named_parameters())
    chosen = {name: parameter for name, parameter in every.items() if "lora_" in name} or every
    return {name: parameter.requires_grad_() for name, parameter in chosen.items()}


def exact_gradients(model: torch.nn.Module, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """Each trained parameter's [rows, size] gradients from plain autograd, mapped from a temporary file."""
    parameters = trained_parameters(model)
    sizes = [parameter.numel() for parameter in parameters.values()]
    with tempfile.TemporaryFile() as file:  # the memory map keeps its content after it is closed
        for row in rows:
            for gradient in torch.autograd.grad(summed_row_losses(model, [row]), list(parameters.values())):
                file.write(gradient.cpu().contiguous().numpy().data)
        file.flush()
        flat = torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(len(rows), sum(sizes))))
    return dict(zip(parameters, flat.split(sizes, dim=1), strict=True))


def inner_products(gradients: torch.Tensor) -> np.ndarray:
    """The inner products of all pairs of rows, in float64."""
    return sum(block @ block.T for block in map(torch.Tensor.double, gradients.split(1 << 16, dim=1))).numpy()


def run_usual_loop(model: torch.nn.Module, rows: list[dict[str, list[int]]]) -> None:
    """One row at a time: the model's own loss, `backward`, and the gradients joined into a vector. No projection."""
    parameters = list(trained_parameters(model).values())
    for row in rows:
        model(**{key: torch.tensor([ids], device=DEVICE) for key, ids in row.items()}, use_cache=False).loss.backward()
        torch.cat([parameter.grad.flatten() for parameter in parameters])
        model.zero_grad()


def run_minimal_loop(model: torch.nn.Module, rows: list[dict[str, list[int]]]) -> None:
    """The least that autograd needs for one row at a time: logits only where labelled, and no vector."""
    parameters = list(trained_parameters(model).values())
    for row in rows:
        torch.autograd.grad(summed_row_losses(model, [row]), parameters)
