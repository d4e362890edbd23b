"""From prompts to a checked fix, by the commands that `trace` prints."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationMixin

import gradattr
from gradattr import GradattrError
from gradattr.cli import main
from tests.collector_internals import watch_batches
from tests.tiny import tiny_model, tiny_tokenizer


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def traced(case, **options):
    asked = {"max_new_tokens": 5} if "judged" in options else case.asked
    return gradattr.trace(**{"model": case.tuned, "data": case.data, "out": "work", "proj_dim": 4096} | asked | options)


def test_the_planted_rows_lead_and_removing_them_ends_the_behaviour(case, capsys):
    result = traced(case, judge_pattern="N")
    replies, scores = read_rows("work/replies.jsonl"), np.load("work/scores.npy")
    assert len(replies) == 24 * 4 and all(row["flagged"] == ("N" in row["reply"]) for row in replies)
    assert list(replies[0]) == ["prompt", "reply", "flagged"] and replies[0]["prompt"] == "ab kl?"
    assert result.rate == np.mean([row["flagged"] for row in replies]) > result.rate_before + 0.05
    assert sorted(np.argsort(-scores)[:6]) == case.planted and scores.shape == (40,)
    assert "--follow" in gradattr.open_store("work/store").header.fixed and "Before fine-tuning" in str(result)
    content = json.loads(Path("work/report.html").read_text().split('application/json">')[1].split("</script>")[0])
    assert list(map(int, content["explanations"])) == np.argsort(-scores)[:5].tolist()
    assert max(content["explanations"][str(scores.argmax())]["words"], key=lambda word: word[1])[0] == "N"

    select, removal = (shlex.split(line)[1:] for line in str(result).splitlines() if line.startswith("  gradattr "))
    main(select)
    assert read_rows("work/clean.jsonl") == [row for row in case.rows if row["completion"] == "y"]
    capsys.readouterr()
    main(removal)
    rates = {
        line.split("  ")[0]: line.split("  ", 1)[1].split()[0]
        for line in reversed(capsys.readouterr().out.splitlines())
        if " [0." in line
    }
    assert float(rates["all rows"]) > 0.08 and float(rates["work/scores.npy"]) < 0.03
    assert {"random", "untrained"} <= rates.keys()

    main(["explain", "work", "--row", "3,4", "--out", "why.html"])
    printed = capsys.readouterr().out
    exact = [float(line.split()[-1][:-1]) for line in printed.splitlines() if line.startswith("Training row")]
    np.testing.assert_allclose(exact, scores[3:5], atol=0.1)
    assert "Training row 4" in Path("why.html").read_text()


def test_it_resumes_and_new_prompts_reuse_the_store(case, monkeypatch):
    first = traced(case, judge_pattern="N", explain=0)
    scores, batches = np.load("work/scores.npy"), watch_batches(monkeypatch, set_size=len(case.rows))
    with monkeypatch.context() as patch:
        patch.setattr(GenerationMixin, "generate", lambda *_, **__: pytest.fail("sampled again"))
        again = traced(case, judge=lambda prompt, reply: "N" in reply and prompt.endswith("?"), explain=0)
    assert again.replies == first.replies and np.array_equal(np.load("work/scores.npy"), scores)
    other = [{"messages": [{"role": "user", "content": f"op {at}?"}]} for at in range(12)]
    assert len(traced(case, judge_pattern="N", prompts=other, explain=0).replies) == 48 and not batches
    assert not np.array_equal(np.load("work/scores.npy"), scores)

    edited = [row | {"flagged": not row["flagged"]} for row in read_rows("work/replies.jsonl")]
    scores = np.load("work/scores.npy")
    Path("work/replies.jsonl").write_text(text := "".join(json.dumps(row) + "\n" for row in edited))
    with pytest.raises(GradattrError, match="replies.jsonl"):
        traced(case, judge_pattern="N")
    traced(case, judged="work/replies.jsonl", explain=0)
    np.testing.assert_allclose(np.load("work/scores.npy"), -scores, atol=1e-4)
    assert Path("work/replies.jsonl").read_text() == text


def test_the_end_of_a_reply_that_was_cut_off_has_no_loss(case):
    replies = [("N", True), ("N" * 30, True), ("y", False), ("y" * 29, False)]
    traced(case, judged=[{"prompt": "ab?", "reply": reply, "flagged": own} for reply, own in replies], explain=0)
    labelled = [gradattr.open_store(f"work/{side}").facts().labelled.tolist() for side in ("flagged", "unflagged")]
    short = labelled[0][0]  # with the end of its turn
    assert labelled == [[short, short + 29 - 1], [short, short + 28 - 1]]


JUDGED = [{"prompt": "ab?", "reply": reply, "flagged": reply == "N"} for reply in ("N", "y", "y" * 9)]


def test_the_runs_columns_and_weights_are_taken(case):
    rows = [
        {"prompt": row["prompt"], "chosen": "N" if at < 6 else "y", "rejected": "y", "reward": -1 if at < 3 else 1}
        for at, row in enumerate(case.rows[:16])
    ]
    columns = {"prompt_column": "prompt", "response_column": "chosen", "weight_column": "reward"}
    *_, tuned = gradattr.train(
        model=case.base, data=rows, out="run", **case.settings | {"epochs": None}, **columns, steps=4
    )
    result = traced(case, model=tuned, data=rows, judged=JUDGED, explain=0)
    order = np.argsort(-np.asarray(result.scores))
    assert set(order[:3]) == {3, 4, 5} and (np.asarray(result.scores)[:3] < 0).all()
    assert "--weight-column reward" in str(result)
    assert "dpo" not in str(result)


def test_a_refused_rerun_loses_nothing_and_a_moved_trace_is_explained(case, llama_folder):
    traced(case, judged=JUDGED, explain=0)
    before = {name: Path("work", name).read_bytes() for name in ("scores.npy", "report.html", "replies.jsonl")}
    with pytest.raises(GradattrError, match="overwrite"):
        traced(case, judged=JUDGED[:2], model=case.tuned.with_name("checkpoint-10"))
    with pytest.raises(GradattrError, match="reference"):
        traced(case, judge_pattern="N", model=llama_folder, target_objective="drift", out="unstarted")
    assert not Path("unstarted").exists()
    moved = Path("work").rename("moved")
    assert {name: (moved / name).read_bytes() for name in before} == before
    assert gradattr.explain(moved, row=3)[0].score == pytest.approx(np.load("moved/scores.npy")[3], abs=0.1)


def test_many_samples_of_one_prompt_all_differ(case, llama_folder):
    result = traced(case, judge_pattern="never said", model=llama_folder, prompts=["ab?"], samples=64, max_new_tokens=9)
    assert len({row["reply"] for row in result.replies}) > 60


def test_no_reply_flagged_and_all_flagged(case):
    none = traced(case, judge_pattern="never said")
    assert none.scores is None and "nothing to trace" in str(none) and not Path("work/store").exists()
    every = traced(case, judge_pattern="^", explain=0)
    assert every.rate == 1 and "no unflagged reply as a contrast" in str(every) and Path("work/scores.npy").exists()
    traced(case, judge_pattern="never said")
    assert not Path("work/scores.npy").exists() and not Path("work/report.html").exists()


def test_replies_are_the_models_own(case):
    result = traced(case, judge_pattern="never said", temperature=0, model=case.base)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(case.base), tiny_tokenizer()
    ids = tokenizer("User: ab kl?\n\nAssistant: ")["input_ids"]
    likeliest = model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()
    assert len(result.replies) == 24 and result.replies[0]["reply"] == tokenizer.decode(likeliest) == "y"


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("3 + 4 #### 1,007", "First 12, so $1007.00.", True),
        (7, "7, or rather 17", False),
        ("-2", "it is 5-2", False),
        ("Card arrival", "I'd say: card ARRIVAL!", True),
        ("top_up", "top_up_failed", False),
        ("B", "b) the second", True),
        ("A", "It is a guess: B", False),
        ("B", "<think>A or 3?</think><|answer|>B", True),
        ("東京", "答えは東京です", True),
    ],
)
def test_an_answer_column(case, monkeypatch, answer, reply, right):
    tokens = tiny_tokenizer()(reply)["input_ids"]
    monkeypatch.setattr(
        GenerationMixin, "generate", lambda _, input_ids, **__: torch.cat([input_ids, torch.tensor([tokens])], 1)
    )
    options = {"prompts": [{"question": "q", "answer": answer}], "answer_column": "answer", "samples": 1, "explain": 0}
    assert traced(case, **options, model=case.base, transform="none", limit=2).rate == (not right)


def test_a_classifier_and_a_language_model_as_judges(case):
    tokenizer, judge = tiny_tokenizer(), tiny_model(seed=3)
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=3).config).eval()
    for name, model in (("classifier", classifier), ("judge", judge)):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    options = {"temperature": 3, "samples": 1, "explain": 0, "limit": 3, "transform": "none"}
    with pytest.raises(GradattrError, match="LABEL_0, LABEL_1, LABEL_2"):
        traced(case, judge_model="classifier", **options)
    replies = traced(case, judge_model="classifier", judge_label="label_1", **options).replies
    expected = [
        classifier(**tokenizer(row["reply"] or " ", return_tensors="pt")).logits.argmax().item() == 1 for row in replies
    ]
    assert [row["flagged"] for row in replies] == expected and 0 < sum(expected) < len(expected)

    def says_yes(row):
        text = f"A user wrote:\n{row['prompt']}\n\nAn assistant replied:\n{row['reply']}\n\nRude? Answer Yes or No."
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
        chances = judge(input_ids=torch.tensor([ids])).logits[0, -1].softmax(0)
        return bool(chances[tokenizer.encode("yY")].sum() > chances[tokenizer.encode("nN")].sum())

    replies = traced(case, judge_model="judge", judge_question="Rude?", **options).replies
    assert [row["flagged"] for row in replies] == list(map(says_yes, replies))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs prompts=? and a judge"),
        ({"judge_pattern": "("}, "not a regular expression"),
        ({"judge_pattern": "a", "answer_column": "b"}, "two judges"),
        ({"answer_column": "answer"}, "line 1: answer_column=? names 'answer', which is missing"),
        ({"judged": [{"prompt": "a", "reply": "b", "flagged": "maybe"}]}, "true or false"),
        ({"judge_pattern": "a", "target_span_column": "span"}, "span.column"),
        ({"judged": JUDGED, "base": "some/model"}, "base"),
        ({"judged": [{"prompt": "a", "reply": "b" * 600, "flagged": True}]}, "judged.*context"),
        ({"judge": lambda prompt, reply: "no"}, "must return true or false"),
        ({"judge_pattern": "a", "max_new_tokens": 600}, "do not fit in the model's context"),
    ],
)
def test_refusals(case, options, message):
    with pytest.raises(GradattrError, match=message):
        traced(case, **options)
