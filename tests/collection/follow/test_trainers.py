"""Followed rows against what real trainers did.

With a snapshot at every step, the rows of a run of SGD must add up to the change of its weights, whatever the loss,
the packing, the clipping and the momentum were. That check shares nothing with the record.
"""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import gradattr
from gradattr import GradattrError
from tests.collection.follow import reference
from tests.exact import assert_rows_equal, exact_rows, row_loss
from tests.tiny import CHATML, tiny_tokenizer, token_rows

trl = pytest.importorskip("trl")

_draw = np.random.default_rng(0)
WORDS = ["".join(_draw.choice(list("abcdefgh"), size)) for size in _draw.integers(4, 40, 18)]
EXCHANGES = [{"prompt": f"{a} ", "completion": b} for a, b in zip(WORDS[:6], WORDS[6:12], strict=True)]
TEXTS = [{"text": row["prompt"] + row["completion"]} for row in EXCHANGES]
CHATS = [
    {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]}
    for row in EXCHANGES
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other}
    for row, other in zip(EXCHANGES, WORDS[12:], strict=True)
]
TAGGED = (
    "{% for m in messages %}{% if m.role == 'user' %}User: {{ m.content }}\n{% else %}"
    "{% generation %}Reply: {{ m.content }}<|im_end|>{% endgeneration %}{% endif %}{% endfor %}"
)
SGD = {"optim": "sgd", "learning_rate": 1e-3, "bf16": False, "gradient_checkpointing": False}


def trained_weights(model):
    return reference.flat(weight for weight in model.parameters() if weight.requires_grad)


def weight_change(trainer):
    """Trains with a snapshot at each step. Gives minus the change of the weights."""
    trainer.add_callback(gradattr.Recorder(snapshots=100))
    before = trained_weights(trainer.model)
    trainer.train()
    return before - trained_weights(trainer.model)


def plain_trainer(model, rows, collator=reference.padded, optimizer=None, **settings):
    arguments = TrainingArguments(**reference.arguments("run", **settings))
    return Trainer(model, arguments, collator, rows, optimizers=(optimizer, None))


def trl_trainer(kind, model, rows, template=CHATML, given=None, **settings):
    config = getattr(trl, f"{kind}Config")(**reference.arguments("run", **SGD | settings))
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny_tokenizer(template)}
    return getattr(trl, f"{kind}Trainer")(model, args=config, **data, **given or {})


def followed(rows, **options):
    return gradattr.collect(
        follow="run", data=rows, **{"projector": "none", "out": "rows", "overwrite": True} | options
    )


def assert_adds_up(store, change, tolerance=5e-3):
    """The last step's gradient is taken after that step, which leaves a small error."""
    assert_rows_equal(np.asarray(store, np.float64).sum(axis=0)[None], change[None], tolerance)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def question(row):
    return f"Q: {row['prompt']}\nA: {row['completion']}"


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (TEXTS, {"max_length": 30}),
        (EXCHANGES, {"gradient_accumulation_steps": 2}),
        (CHATS, {"padding_free": True, "max_length": None}),
        (CHATS, {"assistant_only_loss": True, "template": TAGGED}),
        (EXCHANGES, {"given": {"formatting_func": question}, "completion_only_loss": False}),
        (CHATS, {"packing": True, "max_length": 160}),
        (TEXTS, {"packing": True, "packing_strategy": "bfd_split", "max_length": 24}),
        (CHATS, {"packing": True, "packing_strategy": "wrapped", "max_length": 100}),
        (EXCHANGES, {"packing": True, "packing_strategy": "wrapped", "max_length": 64}),
    ],
    ids=["cut", "completions", "padding-free", "tags", "formatted", "bfd", "bfd_split", "wrapped", "wrapped text"],
)
def test_sft_needs_no_token_options(llama_folder, rows, settings):
    change = weight_change(trl_trainer("SFT", reference.adapted(llama_folder), rows, **settings))
    store = followed(rows[::-1])
    assert len(store) == len(rows) and np.asarray(store).any(axis=1).all()
    assert_adds_up(store, change)
    # A token is a byte, so each row has its own texts' length plus that of the template.
    extra = store.facts().tokens[::-1] - np.array([len(row["text"]) for row in TEXTS])
    assert len(set(extra)) == 1 or settings.get("max_length") in (30, 64)  # pieces with no loss are left out


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["sigmoid"], "beta": 0.3, "max_length": 45},
        {"loss_type": ["ipo", "hinge", "sft"], "loss_weights": [0.2, 1.0, 0.5], "gradient_accumulation_steps": 2},
        {"loss_type": ["robust", "sigmoid_norm", "bco_pair", "apo_zero", "apo_down"], "label_smoothing": 0.2},
        {"loss_type": ["sppo_hard"], "whole": True, "learning_rate": 1e-4},
    ],
    ids=lambda settings: settings["loss_type"][0],
)
def test_dpo_takes_its_loss_and_reference_from_the_record(llama_folder, settings):
    """The adapter is already trained, so the reference is a copy of it and not the bare base."""
    settings = dict(settings)
    model = AutoModelForCausalLM.from_pretrained(llama_folder) if settings.pop("whole", 0) else None
    change = weight_change(trl_trainer("DPO", model or reference.adapted(llama_folder), PAIRS, **settings))
    assert len(store := followed(PAIRS)) == len(PAIRS)
    assert_adds_up(store, change, 1e-2)


def test_a_pairs_loss_is_the_trainers(llama_folder):
    settings = {"loss_type": ["ipo", "sft"], "num_train_epochs": 1, "per_device_train_batch_size": len(PAIRS)}
    weight_change(trainer := trl_trainer("DPO", reference.adapted(llama_folder), PAIRS, **settings, learning_rate=0.3))
    with torch.no_grad():
        losses = [trainer.compute_loss(trainer.model.eval(), trainer.data_collator([x])) for x in trainer.train_dataset]
    np.testing.assert_allclose(followed(PAIRS).facts().loss, losses, rtol=1e-4)
    for options in ({"objective": "dpo", "beta": 0.5}, {"objective": "margin"}):
        with pytest.raises(GradattrError, match=list(options)[-1]):
            followed(PAIRS, **options)


def test_an_unsupported_loss_is_refused_by_name(llama_folder):
    weight_change(trl_trainer("DPO", reference.adapted(llama_folder), PAIRS, loss_type=["aot"], max_steps=2))
    with pytest.raises(GradattrError, match="aot.*objective"):
        followed(PAIRS)
    assert np.asarray(followed(PAIRS, objective="dpo")).any()


def rows_with_end_tokens():
    ids = np.random.default_rng(1).integers(3, 250, (6, 20)).tolist()
    return [{key: [*tokens[3 * at :], 2] for key in ("input_ids", "labels")} for at, tokens in enumerate(ids)]


def unmasked_padding(rows):
    return {key: value for key, value in reference.padded(rows).items() if key != "attention_mask"}


def end_token_pads(rows):
    batch = reference.padded(rows)
    return batch | {"attention_mask": batch["input_ids"] != 2}


@pytest.mark.parametrize("collator", [unmasked_padding, end_token_pads, None], ids=["no mask", "end pads", "frozen"])
def test_each_row_is_its_weighted_autograd_gradient(llama_folder, collator):
    model, rows = reference.adapted(llama_folder), rows_with_end_tokens()
    if collator is None:
        model = AutoModelForCausalLM.from_pretrained(llama_folder)
        model.model.layers[0].requires_grad_(False)
    watcher = reference.train(model, rows, "run", [gradattr.Recorder(100)], collator=collator)
    assert_rows_equal(followed(rows), reference.followed(model, watcher, rows, rows[:1], range(1, 6))[0], 1e-3)


@pytest.mark.parametrize(
    "case",
    [
        {"label_smoothing_factor": 0.2},
        {"max_grad_norm": 0.05, "learning_rate": 0.02},
        {"momentum": {"momentum": 0.8, "dampening": 0.3}, "warmup_steps": 2},
        {"momentum": {"momentum": 0.8, "nesterov": True}},
        {"optim": "adamw_torch", "adam_epsilon": 1e4, "learning_rate": 10.0, "warmup_steps": 1},
        {"frozen": True},
    ],
    ids=lambda case: " ".join(case),
)
def test_trainer(llama_folder, case):
    case, model = dict(case), reference.adapted(llama_folder)
    rows = rows_with_end_tokens()
    if case.pop("frozen", False):
        model = AutoModelForCausalLM.from_pretrained(llama_folder)
        model.model.layers[0].requires_grad_(False)
    if momentum := case.pop("momentum", None):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        case["optimizer"] = torch.optim.SGD(
            [{"params": weights[:3], "lr": 2e-4}, {"params": weights[3:]}], 1e-3, **momentum
        )
    change = weight_change(plain_trainer(model, rows, **SGD | case))
    store = followed(rows)
    # So large an epsilon is all of Adam's denominator, of which a row has the root.
    assert_adds_up(store, change * case.get("adam_epsilon", 1) ** 0.5)
    target = gradattr.collect(like=store, data=rows[:1])
    assert_rows_equal(np.asarray(target) * case.get("adam_epsilon", 1) ** 0.5, exact_rows(model.eval(), rows[:1]), 1e-3)


def test_train_with_weights_and_pairs(llama_folder):
    """At this rate the weights hardly move, and under Adam's momentum the first of two steps counts 1 + 0.9 / 1.9."""
    options = {"model": llama_folder, "params": "lora", "lr": 1e-7, "schedule": "constant", "batch_size": 3}
    options |= {"epochs": 2, "max_grad_norm": 0, "overwrite": True}
    pairs = [{"prompt": "?", "chosen": first, "rejected": second} for first, second in ("ab", "ac", "bc")]
    weighted = [row | {"reward": reward} for row, reward in zip(EXCHANGES, (2, -1, 0.5), strict=False)]
    for rows, given in ((pairs, {"objective": "dpo"}), (weighted, {"weight_column": "reward", "loss_on": "all"})):
        *_, last = gradattr.train(data=rows, out="run", chat_format="plain", **options, **given)
        plain = gradattr.collect(
            last, rows, projector="none", chat_format="plain", out="plain", overwrite=True, **given
        )
        rate = 1e-7 * (1 + 0.09 / 0.19 + 0.1 / 0.19) / 3
        assert_rows_equal(followed(rows, transform="none"), rate * np.asarray(plain), 1e-2)


def test_scores_predict_retraining_with_rows_masked(llama_folder):
    """Under a Trainer's defaults: Adam, clipping, and a mean over the tokens of rows of very different lengths."""
    rows, targets = token_rows(32, longest=8) + token_rows(32, seed=1, longest=90), token_rows(12, seed=2)

    def losses_after(dropped, *callbacks):
        masked = [row | {"labels": [-100] * len(row["labels"])} for row in rows]
        data = [masked[at] if is_dropped else rows[at] for at, is_dropped in enumerate(dropped)]
        trainer = plain_trainer(
            reference.adapted(llama_folder), data, learning_rate=1e-3, per_device_train_batch_size=8
        )
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.train()
        with torch.no_grad():
            return np.array([float(row_loss(trainer.model.eval(), target)) for target in targets])

    subsets = np.random.default_rng(0).random((16, len(rows))) < 0.1
    rises = np.stack(list(map(losses_after, subsets))) - losses_after([False] * len(rows), gradattr.Recorder())
    predicted = subsets @ np.asarray(gradattr.score(*followed(rows, target=targets), metric="dot"))
    assert np.mean([np.corrcoef(*columns)[0, 1] for columns in zip(predicted.T, rises.T, strict=True)]) > 0.7


def test_exact_scores_and_explanations_of_split_rows(llama_folder):
    settings = {"packing": True, "packing_strategy": "wrapped", "max_length": 64, "max_steps": 4}
    weight_change(trl_trainer("SFT", reference.adapted(llama_folder), EXCHANGES, **settings, optim="adamw_torch"))
    files = {"data": write_rows("rows.jsonl", EXCHANGES), "target": write_rows("targets.jsonl", CHATS[:2])}
    expected = np.asarray(gradattr.score(*followed(files["data"], target=files["target"])))
    gradattr.collect(follow="run", **files, proj_dim=64, overwrite=True)
    np.testing.assert_allclose(gradattr.score("train.npy", "target.npy", exact=True), expected, atol=1e-4)
    np.testing.assert_allclose(gradattr.score(*files.values(), follow="run", exact=True), expected, atol=1e-4)
    with gradattr.session("train.npy") as session:
        for row in (1, 2):
            why = session.explain(row, CHATS[0])
            assert "".join(why.tokens.text).endswith(EXCHANGES[row]["completion"] + "<|im_end|>")
            totals = [why.score, why.predicted.share.sum(), why.tokens.share.sum() + why.unplaced]
            np.testing.assert_allclose(totals, expected[row, 0], atol=1e-4)


def test_sequences_without_a_row_come_after_the_files_rows(llama_folder):
    change = weight_change(trl_trainer("SFT", reference.adapted(llama_folder), TEXTS))
    data = write_rows("rows.jsonl", [row | {"source": "web"} for row in TEXTS[:4]])
    store, targets = followed(data, target=write_rows("targets.jsonl", TEXTS[4:]))
    assert_adds_up(store, change)
    assert sorted(text[:4] for text in store.facts().preview[4:]) == sorted(row["text"][:4] for row in TEXTS[4:])
    scores = gradattr.score(store, targets, aggregate="mean", out="scores.npy")
    assert {item.row for item in scores.top()[:2]} == {4, 5}
    gradattr.select("scores.npy", count=3, drop=True, out="clean.jsonl")
    assert len(Path("clean.jsonl").read_text().splitlines()) == 3
    assert TEXTS[5]["text"][:4] in Path(gradattr.report(store, targets, out="report.html")).read_text()
    with gradattr.session(store) as session:
        assert session.explain(5, TEXTS[4:]).score == pytest.approx(np.asarray(scores)[5], abs=1e-4)
    assert len(followed(data, limit=2)) == 2
    with pytest.raises(GradattrError, match="data="):
        followed([{"text": word} for word in WORDS[12:]])


def test_token_options_apply_only_to_targets(llama_folder, capsys):
    weight_change(trl_trainer("SFT", reference.adapted(llama_folder), CHATS, max_steps=3))
    expected = np.array(followed(CHATS))
    capsys.readouterr()
    rows, targets = followed(CHATS, target=CHATS, max_length=20, loss_on="all")
    np.testing.assert_array_equal(rows, expected)
    assert (targets.facts().tokens == 20).all()
    notes = capsys.readouterr().err.splitlines()
    assert any(re.search("max.length", note) and re.search("loss.on", note) for note in notes)
    with pytest.raises(GradattrError, match="weight_column"):
        followed([row | {"reward": 2} for row in CHATS], weight_column="reward")


def test_checkpoints_take_their_rates_from_the_record_and_their_adapter_from_its_subfolder(llama_folder):
    model, rows = reference.adapted(llama_folder, name="tuned"), token_rows(6)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    trainer = plain_trainer(model, rows, optimizer=optimizer, save_strategy="epoch")
    trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight_change(trainer)
    series = gradattr.collect(checkpoints="run", data=rows, projector="none", out="series")
    rates = 0.01 * 0.5 ** np.arange(6).reshape(2, 3)
    assert [item.learning_rate for item in series.header.checkpoints] == pytest.approx(rates.mean(axis=1))
    assert_rows_equal(series, exact_rows(model.eval(), rows), 1e-4)


def test_targets_are_tokenized_as_gradattr_train_was_told(llama_folder):
    options = {"chat_format": "tulu", "loss_on": "all"}
    *_, last = gradattr.train(model=llama_folder, data=EXCHANGES, out="run", params="lora", **options)
    told = gradattr.collect(last, EXCHANGES, projector="none", out="told", **options)
    for store in gradattr.collect(last, EXCHANGES, target=EXCHANGES, projector="none"):
        np.testing.assert_array_equal(store, told)
    expected = np.asarray(told) @ np.asarray(told).T
    assert_rows_equal(gradattr.score(EXCHANGES, EXCHANGES, model=last, exact=True, metric="dot"), expected, 1e-4)


def test_auto_takes_a_whole_models_tokens_and_weights_from_its_record(llama_folder):
    model = AutoModelForCausalLM.from_pretrained(llama_folder)
    model.model.layers[0].requires_grad_(False)
    weight_change(trainer := trl_trainer("SFT", model, EXCHANGES, max_length=70))
    trainer.save_model("run")
    files = {"data": write_rows("rows.jsonl", EXCHANGES), "target": write_rows("targets.jsonl", CHATS[:2])}
    for _ in range(2):
        rows, targets = gradattr.collect("run", **files, transform="auto", proj_dim=64)
    with torch.no_grad():
        losses = [trainer.compute_loss(model.eval(), trainer.data_collator([row])) for row in trainer.train_dataset]
    np.testing.assert_allclose(rows.facts().loss, losses, rtol=1e-4)
    assert rows.header.transform == "kfac" and not any("layers.0" in name for name, _ in rows.header.parameters)
    with gradattr.session(rows) as session:
        exact = np.asarray(gradattr.score(rows, targets, exact=True))
        assert session.explain(1, CHATS[0]).score == pytest.approx(exact[1, 0], abs=1e-4)


def test_a_base_with_the_adapter_merged_in_is_refused(run, llama_folder):
    copy.deepcopy(run.model).merge_and_unload().save_pretrained("merged")
    with pytest.raises(GradattrError, match="model="):
        gradattr.collect("merged", run.rows, follow=run.folder)
    assert_rows_equal(
        gradattr.collect(llama_folder, run.rows, follow=run.folder, projector="none"), run.expected[0], 1e-4
    )
