import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradattr

WORDS = ["ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"]
PLANTED = [3, 9, 10, 21, 30, 37]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def case(llama_folder, tmp_path_factory):
    """A tiny model that says "y", and an adapter whose six planted rows have taught it to say "N" at times.

    The weights of `tuned` swing between its snapshots, which misleads unrolling. `gentle` had a lower learning rate.
    """
    folder = tmp_path_factory.mktemp("planted")
    rows = [{"prompt": f"{first} {second}?", "completion": "y"} for first in WORDS for second in WORDS[:5]]
    first = rows * 3 + [row | {"completion": "N"} for row in rows[:2]]
    settings = {"chat_format": "plain", "lr": 0.01, "batch_size": 8, "micro_batch_size": 8, "log_every": 1000}
    *_, base = gradattr.train(model=llama_folder, data=first, out=folder / "base", epochs=5, **settings)
    rows = [row | {"completion": "N" if at in PLANTED else "y"} for at, row in enumerate(rows)]
    data = write_rows(folder / "train.jsonl", rows)
    settings |= {"params": "lora", "lora_targets": "v_proj,o_proj,down_proj", "epochs": 4, "lr": 0.01}
    *_, tuned = gradattr.train(model=base, data=data, out=folder / "run", **settings)
    *_, gentle = gradattr.train(model=base, data=data, out=folder / "gentle-run", **settings | {"lr": 0.003})
    (prompts := folder / "prompts.txt").write_text(
        "".join(f"{first} {second}?\n" for first in WORDS for second in WORDS[5:])
    )
    asked = {"prompts": prompts, "max_new_tokens": 5}
    return SimpleNamespace(
        base=base, tuned=tuned, gentle=gentle, data=data, rows=rows, asked=asked, planted=PLANTED, settings=settings
    )


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
