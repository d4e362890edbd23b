"""A run's saved arguments are checked whenever its record does not supply the rows' tokens."""

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

import gradattr
from tests.exact import with_lora
from tests.tiny import tiny_tokenizer

trl = pytest.importorskip("trl")


def test_rows_that_lost_their_start_are_not_scored_by_their_start(llama_folder, tmp_path):
    """With --transform kfac the run is not followed, although it has a record."""
    rows = [{"prompt": "ab?", "completion": " word" * count} for count in (1, 8)]
    arguments = trl.SFTConfig(
        tmp_path / "run", use_cpu=True, bf16=False, report_to="none", max_length=12, truncation_mode="keep_end"
    )
    trainer = trl.SFTTrainer(
        with_lora(AutoModelForCausalLM.from_pretrained(llama_folder)),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
        callbacks=[gradattr.Recorder(snapshots=1)],
    )
    trainer.train()
    trainer.save_model()
    judged = [{"prompt": "ab?", "reply": reply, "flagged": reply == "no"} for reply in ("no", "yes")]
    with pytest.raises(gradattr.GradattrError, match="max_length"):
        gradattr.trace(tmp_path / "run", rows, judged=judged, out=tmp_path / "work", transform="kfac")
