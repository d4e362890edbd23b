"""A pool of short rows from Dolly, GSM8K and MBPP, and targets that are not in it."""

import json
import random
from pathlib import Path

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCES = ("gsm8k", "mbpp", "dolly")
LONGEST = 116  # tokens of prompt and reply


def write_mixture(data: Path, out: Path, rows: int, targets: int) -> None:
    """Writes pool.jsonl with a third from each source, and dolly.jsonl, gsm8k.jsonl and mbpp.jsonl as targets."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def lines(name: str) -> list[dict[str, str]]:
        return [json.loads(line) for line in (data / name).read_text().splitlines()]

    def short(source: str, pairs: list[tuple[str, str]]) -> list[dict[str, str]]:
        pairs = list(dict(pairs).items())  # no prompt twice
        random.Random(0).shuffle(pairs)
        kept = [pair for pair in pairs if sum(len(tokenizer.tokenize(text)) for text in pair) <= LONGEST]
        return [{"prompt": prompt, "response": reply, "source": source} for prompt, reply in kept]

    dolly = json.loads((data / "dolly_sample.json").read_text())
    sources = {
        "dolly": [(f"{row['instruction']}\n\n{row['context']}".strip(), row["response"]) for row in dolly],
        "gsm8k": [(row["question"], row["answer"]) for row in lines("gsm8k_train.jsonl")],
        "mbpp": [(row["text"], row["code"]) for row in lines("mbpp.jsonl")],
    }
    found = {name: short(name, pairs) for name, pairs in sources.items()}
    files = {name: own[rows // 3 :][:targets] for name, own in found.items()}
    files["gsm8k"] = short("gsm8k", [(row["question"], row["answer"]) for row in lines("gsm8k_test.jsonl")])[:targets]
    files["pool"] = [row for own in found.values() for row in own[: rows // 3]]
    assert [len(own) for own in files.values()] == [targets] * 3 + [rows], "too few short rows"
    random.Random(0).shuffle(files["pool"])
    out.mkdir(parents=True, exist_ok=True)
    for name, own in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
