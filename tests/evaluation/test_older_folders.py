"""A resumed evaluation decodes its new replies in the same way as the replies that its folder already has."""

import json

import numpy as np
import pytest

import gradattr
from tests.tiny import tiny_tokenizer, token_rows


def saved_replies(path):
    with np.load(path) as arrays:
        return [reply for replies in json.loads(str(arrays["replies"])) for reply in replies]


@pytest.mark.parametrize("is_older", [False, True])
def test_resuming_does_not_mix_replies_with_and_without_special_tokens(llama_folder, tmp_path, is_older):
    options = {"model": llama_folder, "data": token_rows(4), "scores": np.arange(4.0), "count": 1, "runs": 2}
    options |= {"prompts": [{"prompt": "a"}], "judge_pattern": "a", "samples": 32, "max_new_tokens": 24}
    out = tmp_path / "removal"
    gradattr.evaluate("removal", **options, out=out)
    special_tokens = list(tiny_tokenizer().get_added_vocab())
    first = saved_replies(out / "start.npz")
    assert any(token in reply for token in special_tokens for reply in first)

    (out / "start.npz").unlink()
    if is_older:
        record = json.loads((out / "evaluation.json").read_text())
        del record["replies_keep_special_tokens"]
        (out / "evaluation.json").write_text(json.dumps(record))
        for manifest in out.glob(".*"):  # older folders have no list of the files that gradattr wrote
            manifest.unlink()
    gradattr.evaluate("removal", **options, out=out)

    resumed = saved_replies(out / "start.npz")
    assert ("replies_keep_special_tokens" in json.loads((out / "evaluation.json").read_text())) != is_older
    if is_older:
        assert not any(token in reply for token in tiny_tokenizer().all_special_tokens for reply in resumed)
        assert all(reply == reply.strip() for reply in resumed)
        assert resumed != first
    else:
        assert resumed == first
