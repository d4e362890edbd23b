from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from tests.attribution.exact.reference import Run, gradients, write_rows
from tests.exact import with_lora
from tests.tiny import token_rows


@pytest.fixture(scope="session")
def case(tmp_path_factory, llama_folder):
    """Training rows and two sets of targets, as files and as whole gradients of a model with tied embeddings."""
    folder, model = tmp_path_factory.mktemp("rows"), AutoModelForCausalLM.from_pretrained(llama_folder)
    rows = {"train": token_rows(80), "a": token_rows(3, seed=1), "b": token_rows(2, seed=2)}
    rows["a"] = [row | {"topic": topic} for row, topic in zip(rows["a"], "xyx", strict=True)]
    rows["b"] = [row | {"topic": "z"} for row in rows["b"]]
    return SimpleNamespace(
        model=llama_folder,
        rows=rows,
        files={name: write_rows(folder / f"{name}.jsonl", file_rows) for name, file_rows in rows.items()},
        gradients={name: gradients(model, file_rows) for name, file_rows in rows.items()},
    )


@pytest.fixture(scope="session")
def run(tmp_path_factory, case):
    model = with_lora(AutoModelForCausalLM.from_pretrained(case.model))
    return Run(tmp_path_factory.mktemp("run"), model, case.rows["train"])
