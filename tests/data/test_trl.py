"""The flags that docs/data.md gives for TRL's SFTTrainer, against the labels that it trains on."""

import pytest
from datasets import Dataset

from gradattr.data import IGNORED
from tests.data.styles import CHATML_TAGGED, LLAMA3, styled_tokenizer
from tests.data.support import assistant, examples_of, user
from tests.tiny import tiny_model

trl = pytest.importorskip("trl")

CHAT = [user("How long?"), assistant("the rice takes ten"), user("And then?"), assistant("the pan is hot")]
MESSAGES = [{"messages": CHAT}, {"messages": CHAT[:2]}]
TURNS = [{"prompt": CHAT[:3], "completion": CHAT[3:]}, {"prompt": CHAT[:1], "completion": CHAT[1:]}]
STRINGS = [{"prompt": "Stir the", "completion": " rice"}, {"prompt": "Stir th", "completion": "e onions"}]
CASES = {
    "text": ([{"text": "the pan is hot"}, {"text": "rice</s>"}], LLAMA3, {}, {}),
    "messages": (MESSAGES, LLAMA3, {}, {"loss_on": "all"}),
    "truncated": (MESSAGES, LLAMA3, {"max_length": 30}, {"loss_on": "all", "max_length": 30}),
    "assistant-only": (MESSAGES, CHATML_TAGGED, {"assistant_only_loss": True}, {"loss_on": "generation"}),
    "turns": (TURNS, CHATML_TAGGED, {}, {"loss_on": "completion"}),
    "turns-whole": (TURNS, LLAMA3, {"completion_only_loss": False}, {"loss_on": "all"}),
    "strings": (STRINGS, LLAMA3, {}, {"chat_format": "raw", "loss_on": "completion"}),
    "strings-whole": (STRINGS, LLAMA3, {"completion_only_loss": False}, {"chat_format": "raw", "loss_on": "all"}),
    "ids": ([{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}], LLAMA3, {"completion_only_loss": True}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_flags_reproduce_the_trainers_labels(case, tmp_path):
    rows, template, settings, flags = CASES[case]
    tokenizer = styled_tokenizer(template)
    trainer = trl.SFTTrainer(
        tiny_model(vocab_size=len(tokenizer)),
        trl.SFTConfig(output_dir=tmp_path, use_cpu=True, bf16=False, report_to=[], **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    examples = examples_of(rows, tokenizer, **flags)
    assert len(trainer.train_dataset) == len(examples)
    for index, row in enumerate(trainer.train_dataset):
        batch = trainer.data_collator([row])
        ids, labels, _ = examples.sequences(index)[0]
        assert ids.tolist() == batch["input_ids"][0].tolist()
        assert labels.tolist() == [IGNORED, *batch["labels"][0, 1:].tolist()]
    assert examples_of(trainer.train_dataset, tokenizer).hashes.tolist() == examples.hashes.tolist()
