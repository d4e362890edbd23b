"""Revisions of a hub model, from a hub cache that the tests fill themselves."""

import huggingface_hub
import numpy as np
import pytest

import gradattr
from gradattr import GradattrError
from gradattr.config.model import ModelOptions
from gradattr.models import load_tokenizer, resolve_names
from tests.exact import assert_rows_equal, exact_rows, whole_rows, with_lora
from tests.models.support import edit_json
from tests.tiny import tiny_model, tiny_tokenizer, token_rows

ROWS = token_rows(3)
NAME, FIRST, SECOND = "someone/tiny", "a" * 40, "b" * 40


@pytest.fixture
def point(tmp_path, monkeypatch):
    """A function that moves a branch or tag. Both start at the first commit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--tiny"
    for seed, commit in enumerate((FIRST, SECOND)):
        tiny_model(seed=seed).save_pretrained(repository / "snapshots" / commit)
        tiny_tokenizer(f"template {seed}").save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()

    def point(name, commit):
        (repository / "refs" / name).write_text(commit)

    point("main", FIRST)
    point("v1", FIRST)
    return point


def test_a_revision_chooses_the_weights_and_the_tokenizer(tmp_path, point):
    point("main", SECOND)
    assert_rows_equal(whole_rows(tmp_path, NAME, ROWS, revision="v1"), exact_rows(tiny_model(seed=0), ROWS))
    for revision, template in (("v1", "template 0"), (None, "template 1")):
        assert load_tokenizer(resolve_names(ModelOptions(model=NAME, revision=revision))).chat_template == template
    with pytest.raises(GradattrError, match=NAME):
        whole_rows(tmp_path, NAME, ROWS, revision="v9")


def test_a_store_stays_with_its_commit_when_the_branch_moves(tmp_path, point):
    options = {"out": tmp_path / "train", "proj_dim": 256, "target_out": tmp_path / "target"}
    assert gradattr.collect(NAME, ROWS[:2], target=ROWS, **options)[0].header.settings["revision"] == FIRST
    point("main", SECOND)
    train, target = gradattr.collect(NAME, ROWS, target=ROWS, **options)
    like = gradattr.collect(data=ROWS, like=train, out=tmp_path / "like")
    with gradattr.session(train) as session:
        results = [gradattr.score(train, like), session.score(ROWS)]
    results.append(gradattr.score(train, target, exact=True, data=ROWS, target_data=ROWS))
    assert all(np.diag(scores) == pytest.approx(1, abs=1e-3) for scores in results)
    with pytest.raises(GradattrError, match="revision.*like=|like=.*revision"):
        gradattr.collect(data=ROWS, like=train, out=tmp_path / "other", revision="main")
    assert gradattr.collect(NAME, ROWS, out=train.path, overwrite=True).header.settings["revision"] == SECOND


def test_an_adapter_names_the_revision_of_its_base(tmp_path, point):
    [adapter] = gradattr.train(model=NAME, revision="v1", data=ROWS, out=tmp_path / "run", params="lora")
    point("main", SECOND)
    point("v1", SECOND)
    assert gradattr.collect(adapter, ROWS, out=tmp_path / "s", proj_dim=4).header.settings["revision"] == FIRST
    with pytest.raises(GradattrError, match=r"(?<!-)revision"):
        gradattr.train(model=NAME, revision="v1", data=ROWS, out=tmp_path / "run", params="lora")


def test_an_adapter_whose_revision_is_not_found_is_refused(tmp_path, point):
    with_lora(tiny_model()).save_pretrained(adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME, revision="deleted-branch")
    with pytest.raises(GradattrError, match="revision"):
        gradattr.collect(adapter, ROWS, out=tmp_path / "s", proj_dim=4)
    edit_json(adapter / "adapter_config.json", revision="unsloth")
    assert gradattr.collect(adapter, ROWS, out=tmp_path / "s", proj_dim=4).header.settings["revision"] == FIRST


def test_a_folder_has_no_revision(tmp_path, llama_folder):
    with pytest.raises(GradattrError, match="revision"):
        whole_rows(tmp_path, llama_folder, ROWS, revision="main")
