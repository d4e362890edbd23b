from types import SimpleNamespace

import pytest

import gradattr
from tests.collection.follow import reference
from tests.tiny import token_rows


@pytest.fixture(scope="session")
def run(llama_folder, tmp_path_factory):
    """A recorded adapter: 2 epochs of 3 steps, each of two batches. Shared: copy it before changing it."""
    folder, model = tmp_path_factory.mktemp("followed") / "run", reference.adapted(llama_folder)
    rows, targets = token_rows(11), token_rows(3, seed=1)
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
    settings["logging_strategy"] = "steps"
    watcher = reference.train(model, rows, folder, [gradattr.Recorder(snapshots=2)], **settings)
    expected = reference.followed(model, watcher, rows, targets, [3, 5])
    return SimpleNamespace(
        folder=folder, model=model, rows=rows, targets=targets, watcher=watcher, settings=settings, expected=expected
    )


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
