"""A Trainer keeps any adapter but `default` in a subfolder of each checkpoint."""

import shutil

import numpy as np
import pytest
import transformers
from peft import LoraConfig, get_peft_model

import gradattr
from gradattr import GradattrError
from tests.tiny import save_tiny, token_rows


def test_a_checkpoint_gives_its_named_adapter_and_optimizer_state(tmp_path):
    save_tiny(tmp_path / "model")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model = get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM"), adapter_name="tuned")
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in token_rows(3)]
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, per_device_train_batch_size=1, learning_rate=0.01, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    checkpoint = tmp_path / "run" / "checkpoint-2"
    shutil.copytree(checkpoint / "tuned", checkpoint / "ref")

    def collect(model, out, **options):
        return np.array(
            gradattr.collect(model, rows, out=tmp_path / out, transform="adam", projector="none", **options)
        )

    expected = collect(model, "live", optimizer_state=trainer.optimizer)
    np.testing.assert_allclose(collect(checkpoint, "checkpoint"), expected, atol=1e-4)
    np.testing.assert_allclose(collect(checkpoint / "tuned", "subfolder"), expected, atol=1e-4)
    shutil.copytree(checkpoint / "tuned", checkpoint / "second")
    with pytest.raises(GradattrError, match="second, tuned"):
        collect(checkpoint, "ambiguous")
