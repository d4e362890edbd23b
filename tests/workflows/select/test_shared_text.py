"""Rows that share an instruction are not copies of each other, and real copies among them are still found."""

import random
import string

import numpy as np
import pytest

import gradattr
from tests.ui.cases import store_of_rows


def words(draw, count):
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 6))) for _ in range(count))


def with_typo(draw, text):
    at = draw.randrange(len(text))
    return text[:at] + draw.choice(string.digits) + text[at + 1 :]


def kept(rows):
    return gradattr.select(-np.arange(len(rows)), rows, fraction=1, dedupe=0.8).rows.tolist()


def labelled(prompts):
    return [{"prompt": prompt, "completion": "yn"[at % 2]} for at, prompt in enumerate(prompts)]


LONG = [words(random.Random(f"instruction {number}"), 150) for number in range(8)]
LAYOUTS = {
    "prefix": lambda draw, text: f"{LONG[0]}\nText: {text}",
    "suffix": lambda draw, text: f"{text} {LONG[0]}",
    "both sides": lambda draw, text: f"{LONG[0]} {text} {LONG[1]}",
    "middle": lambda draw, text: f"{text[:12]} {LONG[0]} {text[12:]}",
    "several templates": lambda draw, text: f"{draw.choice(LONG[:5])} {text}",
    "examples in any order": lambda draw, text: "\n".join([*draw.sample(LONG, 4), text]),
    "mostly the same opening": lambda draw, text: f"{LONG[0]} {'what is the ' * (draw.random() < 0.9)}{text}",
    "no spaces": lambda draw, text: "".join(chr(0x4E00 + ord(letter)) for letter in f"{LONG[0]} {text}"),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_copies_among_templated_rows_are_passed_over(layout, seed):
    draw = random.Random(seed)
    rows = labelled(layout(draw, words(draw, 7)) for _ in range(60))
    copies = [rows[3], rows[4] | {"prompt": rows[4]["prompt"].upper() + "!"}, rows[5] | {"completion": "maybe"}]
    assert kept(rows + copies) == list(range(60))


@pytest.mark.parametrize("count", [3, 5])
def test_a_few_questions_about_one_passage_are_kept(count):
    draw = random.Random(count)
    rows = labelled(f"{LONG[0]} {passage} {words(draw, 6)}" for passage in LONG[1:] for _ in range(count))
    assert len(kept(rows)) == len(rows)


def test_short_inputs_with_two_labels_are_kept():
    draw = random.Random(0)
    rows = labelled(f"{LONG[0]} {words(draw, 3)}" for _ in range(200))
    assert len(kept(rows)) == len(rows)


def test_tiny_questions_with_their_own_answers_are_kept():
    rows = [{"prompt": f"{LONG[0]} {a}+{b}", "completion": str(a + b)} for a in range(10, 20) for b in range(10, 20)]
    assert kept([*rows, rows[7]]) == list(range(100))


def test_one_input_under_two_instructions_is_no_copy():
    inputs = [words(random.Random(100 + seed), 30) for seed in range(20)]
    assert len(kept(labelled(f"{instruction} {text}" for instruction in LONG[:2] for text in inputs))) == 40


EDITS = {
    "none": lambda draw, text: text,
    "a typo": with_typo,
    "a counter": lambda draw, text: f"{text} {draw.randrange(1000)}",
    "another word": lambda draw, text: text.replace(draw.choice(text.split()), words(draw, 1), 1),
}


@pytest.mark.parametrize("instruction", ["", LONG[0]], ids=["plain", "templated"])
@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_many_copies_of_one_row_are_no_template(edit, count, instruction):
    draw = random.Random(count)
    texts = [words(draw, 60) for _ in range(20)]
    texts += [edit(draw, texts[0]) for _ in range(count)]
    assert kept([{"prompt": f"{instruction} {text}", "completion": "ok"} for text in texts]) == list(range(20))


def test_audit_names_the_copy_among_templated_rows(tmp_path):
    draw = random.Random(0)
    rows = labelled(f"{LONG[0]} {words(draw, 7)}" for _ in range(20))
    store = store_of_rows(tmp_path / "train", [*rows, rows[3]], np.random.default_rng(0).normal(size=(21, 16)))
    assert gradattr.audit(store).copy_of.tolist() == [-1] * 20 + [3]
