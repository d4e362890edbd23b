from types import SimpleNamespace

import pytest

import gradattr
from tests.collection.follow import reference
from tests.tiny import token_rows


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run(llama_folder, tmp_path_factory):
    """A Trainer's run of 8 steps on an adapter, with its scores. Shared: copy it before changing it."""
    folder, model = tmp_path_factory.mktemp("unrolled") / "run", reference.adapted(llama_folder)
    rows, targets = token_rows(12), token_rows(3, seed=1)
    settings = {"per_device_train_batch_size": 3, "learning_rate": 2e-3, "save_strategy": "steps", "save_steps": 4}
    reference.train(model, rows, folder, [gradattr.Recorder(snapshots=2)], **settings)
    scores = gradattr.score(rows, targets, unroll=folder).matrix()
    return SimpleNamespace(folder=folder, model=model, rows=rows, targets=targets, scores=scores)
