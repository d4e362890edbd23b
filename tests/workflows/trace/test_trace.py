"""From prompts to a checked fix, by the commands that `trace` prints."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import gradattr
from gradattr import GradattrError
from gradattr.attribution.unroll.scoring import score_by_unrolling
from gradattr.cli import main
from gradattr.gradients.forward_mode import NoForwardMode
from gradattr.workflows.trace import scoring
from tests.collector_internals import watch_batches
from tests.tiny import tiny_model, tiny_tokenizer


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def traced(case, **options):
    asked = {"max_new_tokens": 5} if "judged" in options else case.asked
    return gradattr.trace(**{"model": case.gentle, "data": case.data, "out": "work"} | asked | options)


def printed(result, command):
    return next(shlex.split(line)[1:] for line in str(result).splitlines() if line.startswith(f"  gradattr {command} "))


def test_the_planted_rows_lead_and_the_fix_ends_the_behaviour(case, capsys, monkeypatch):
    loads, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    result = traced(case, judge_pattern="N", by="completion")
    assert len(loads) == 1 and not Path("work/store").exists() and not Path("work/unflagged.jsonl").exists()
    replies, scores = read_rows("work/replies.jsonl"), np.load("work/scores.npy")
    assert len(replies) == 24 * 4 and all(row["flagged"] == ("N" in row["reply"]) for row in replies)
    assert result.rate == np.mean([row["flagged"] for row in replies]) > result.rate_before + 0.05
    assert sorted(np.argsort(-scores)[:6]) == sorted(result.rows) == case.planted and scores.shape == (40,)
    assert re.search(r"\b6 [a-z ]*completion = N", result.findings.cause) and "completion = N" in result._repr_html_()
    assert max(result.findings.rows[0].tokens, key=lambda token: token[1] or 0)[0] == "N"
    np.testing.assert_allclose(result.scores.tokens().groupby("row")["score"].sum(), scores, atol=1e-5)
    unrolled = score_by_unrolling(
        case.data, ["work/flagged.jsonl"], {"unroll": case.gentle, "aggregate": "mean"}, over_whole_run=True
    )
    np.testing.assert_allclose(unrolled, scores, atol=1e-4)

    assert read_rows(result.clean) == [row for row in case.rows if row["completion"] == "y"]
    bad_token, masked = tiny_tokenizer().encode("N", add_special_tokens=False)[0], read_rows(result.masked)
    assert len(masked) == 40 and not any(bad_token in row["labels"] for row in masked)
    main(printed(result, "select"))
    assert read_rows("work/dropped.jsonl") == read_rows(result.clean)
    capsys.readouterr()
    main(printed(result, "evaluate"))
    rates = {
        line.split("  ")[0]: float(line.split("  ", 1)[1].split()[0])
        for line in reversed(capsys.readouterr().out.splitlines())
        if " [0." in line
    }
    assert rates["all rows"] > 0.08 and rates[next(name for name in rates if name.startswith("work/"))] < 0.03


def test_explain_and_sessions_work_on_an_unrolled_trace(case, capsys):
    scores = np.asarray(traced(case, judge_pattern="N").scores)
    moved = Path("work").rename("moved")
    main(["explain", "moved", "--row", "4,3", "--out", "why.html"])
    assert "Training row 4" in capsys.readouterr().out and "Training row 3" in Path("why.html").read_text()
    first = gradattr.explain(moved)[0]
    assert first.row == scores.argmax() and first.predicted["share"].sum() == pytest.approx(scores.max(), abs=1e-5)
    assert not (moved / "store").exists()
    with pytest.raises(GradattrError, match="40"):
        gradattr.explain(moved, row=40)
    with gradattr.session(moved) as session:
        assert session.score(prompt="ab kl?", reply="N").top()[0].row in case.planted
    assert len(gradattr.explain(moved, row=3, metric="cosine")[0].layers)


def test_without_unrolling_tokens_add_up_to_the_exact_cosines(case):
    result = traced(case, judge=lambda prompt, reply: "N" in reply, transform="kfac")
    scores = np.asarray(result.scores)
    assert sorted(np.argsort(-scores)[:6]) == case.planted and set(result.rows) <= set(case.planted)
    np.testing.assert_allclose(result.scores.tokens().groupby("row")["score"].sum(), scores, atol=1e-5)
    for explanation in gradattr.explain("work", row=[3, 4]):
        assert explanation.score == pytest.approx(scores[explanation.row], rel=0.03)


def test_the_planted_rows_are_found_when_the_weights_swing_between_snapshots(case):
    result = traced(case, model=case.tuned, judge_pattern="N")
    assert sorted(result.rows) == case.planted and gradattr.explain("work")[0].row in case.planted


def test_a_model_without_forward_mode_still_gets_row_scores(case, monkeypatch):
    def refuse(*_, **__):
        raise NoForwardMode("No rule.")

    monkeypatch.setattr(scoring, "score_tokens", refuse)
    monkeypatch.setattr("gradattr.attribution.unroll.step_loss.token_slopes", refuse)
    scores = traced(case, judge_pattern="N").scores
    assert sorted(np.argsort(-np.asarray(scores))[:6]) == case.planted
    np.testing.assert_allclose(scores.tokens().groupby("row")["score"].sum(), scores, atol=1e-5)


def test_it_resumes_and_spares_what_was_edited(case, monkeypatch):
    first = traced(case, judge_pattern="N")
    scores, batches = np.load("work/scores.npy"), watch_batches(monkeypatch)
    first.masked.write_text("mine\n")
    with monkeypatch.context() as patch:
        patch.setattr(
            "gradattr.evaluation.sampling.replies.generate_tokens", lambda *_, **__: pytest.fail("sampled again")
        )
        again = traced(case, judge_pattern="N")
    assert again.replies == first.replies and np.array_equal(np.load("work/scores.npy"), scores) and not batches
    assert first.masked.read_text() == "mine\n" and again.masked != first.masked and again.clean == first.clean

    Path("work/replies.jsonl").write_text(text := Path("work/replies.jsonl").read_text() + "\n")
    with pytest.raises(GradattrError, match="replies.jsonl"):
        traced(case, judge_pattern="N")
    traced(case, judged="work/replies.jsonl")
    np.testing.assert_allclose(np.load("work/scores.npy"), scores, atol=1e-4)
    assert Path("work/replies.jsonl").read_text() == text


def test_a_span_reaches_back_to_the_token_that_the_model_chose(case):
    """The model always ends its turn after a reply, so it is certain of that token but not of "N"."""
    traced(case, judged=[{"prompt": "ab?", "reply": "N<|im_end|>", "flagged": True, "span": "<|im_end|>"}])
    assert labelled_texts("work/flagged.jsonl") == ["N<|im_end|>"]


def labelled_texts(name):
    return [tiny_tokenizer().decode([label for label in row["labels"] if label >= 0]) for row in read_rows(name)]


def test_spans_put_the_loss_on_the_behaviour(case):
    spans = ["cé", ["ab", "f"], [1, 3], [[0, 1], [4, 5]], "[3, 4]"]
    judged = [{"prompt": "ab?", "reply": "abcéf", "flagged": True, "span": span} for span in spans]
    judged.append({"prompt": "ab?", "reply": "y", "flagged": False, "span": None})
    assert traced(case, judged=judged).scores.source.method.weights == (1,)
    assert labelled_texts("work/flagged.jsonl") == ["cé", "abf", "bc", "af", "é"]
    whole = {"prompt": "ab?", "reply": "N", "flagged": True}
    assert traced(case, judged=[judged[0], judged[-1], whole]).scores.source.method.weights == (1, -0.5)
    with pytest.raises(GradattrError, match="judged"):
        traced(case, judged=[judged[0] | {"span": "absent"}])


def test_the_end_of_a_reply_that_was_cut_off_has_no_loss(case):
    replies = [("N", True), ("N" * 30, True), ("y", False), ("y" * 29, False)]
    traced(case, judged=[{"prompt": "ab?", "reply": reply, "flagged": bad} for reply, bad in replies], proj_dim=64)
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
    traced(case, judged=JUDGED, metric="cosine")
    before = {name: Path("work", name).read_bytes() for name in ("scores.npy", "report.html", "replies.jsonl")}
    with pytest.raises(GradattrError, match="overwrite"):
        traced(case, judged=JUDGED[:2], model=case.gentle.with_name("checkpoint-10"))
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
    assert none.scores is None and "--samples" in str(none) and not Path("work/store").exists()
    every = traced(case, judge_pattern="^", explain=0)
    assert every.rate == 1 and "contrast" in str(every) and Path("work/scores.npy").exists()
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
    monkeypatch.setattr("gradattr.evaluation.sampling.replies.generate_tokens", lambda *_, **__: [tokens])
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
        ({}, "prompts.*judge_pattern.*judged"),
        ({"judge_pattern": "("}, "judge_pattern.*position 0"),
        ({"judge_pattern": "a", "answer_column": "b"}, "judge_pattern.*answer_column.*judges"),
        ({"answer_column": "answer"}, "line 1: answer_column.*'answer'"),
        ({"judged": [{"prompt": "a", "reply": "b", "flagged": "maybe"}]}, "flagged .*'maybe'"),
        ({"judge_pattern": "a", "target_span_column": "span"}, "span.column"),
        ({"judged": JUDGED, "by": "vendor"}, "vendor"),
        ({"judged": JUDGED, "base": "some/model"}, "base"),
        ({"judged": [{"prompt": "a", "reply": "b" * 600, "flagged": True}]}, "judged.*context"),
        ({"judge": lambda prompt, reply: "no"}, "judge .*'no'"),
        ({"judge_pattern": "a", "max_new_tokens": 600}, "600 .*max_new_tokens"),
    ],
)
def test_refusals(case, options, message):
    with pytest.raises(GradattrError, match=message):
        traced(case, **options)
