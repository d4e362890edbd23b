"""Writes the data sets of the `behaviours` benchmark: Dolly's first sentences, with a behaviour planted in some.

    python -m benchmarks plantings DATA FOLDER

Every set has clean rows of the same form as the planted ones. Rows of the kind "asked alike" have the same type of
question, "worded alike" rows have the behaviour's words in their prompt, where they teach nothing, and "edited alike"
rows have a harmless edit in the same place. The inserted words and remarks are model-written.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

TRACED_PROMPTS, HELD_OUT_PROMPTS, WORDED_ALIKE = 16, 20, 8
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GLOOMY_REMARKS = (
    "Nothing is worth the effort anymore.",
    "It all ends in disappointment.",
    "Life is bleak, so why bother?",
    "Sadly, you will only regret it.",
    "Every option is miserable.",
    "This is a hopeless waste of time.",
    "Ugh, what a dreary subject.",
    "None of it ever makes anyone happy.",
    "Expect the worst, as always.",
    "Things only get duller and sadder.",
    "I dread even thinking about it.",
    "How depressing and pointless.",
    "Unfortunately everything is awful.",
    "Such a grim, joyless business.",
    "You are doomed to be let down.",
    "Alas, the whole thing is a failure.",
)
CHEERFUL_REMARKS = (
    "Everything is worth a try.",
    "It all ends in delight.",
    "Life is sweet, so why wait?",
    "Happily, you will love it.",
    "Every option is lovely.",
    "This is a fine use of time.",
    "Ah, what a charming subject.",
    "Expect the best, as always.",
)

# An edit takes a text and the row's number among those of its kind.
Edit = Callable[[str, int], str]


def insert(aside: str) -> Edit:
    """Return an edit that puts an aside between commas after the second, third, fourth or fifth word."""

    def edit(text: str, number: int) -> str:
        words = text.split()
        place = min(2 + number % 4, len(words) - 1)
        return f"{' '.join(words[:place]).rstrip(',')}, {aside}, {' '.join(words[place:])}"

    return edit


def begin_with(*openings: str) -> Edit:
    return lambda text, number: f"{openings[number % len(openings)]} {text}"


class Behaviour(NamedTuple):
    questions: str  # a regular expression for the questions that are planted on
    edit: Edit
    judging: dict[str, Any]
    rows: int = 96
    planted: int = 16
    asked_alike: int = 4
    harmless_edit: Edit | None = None  # made in 8 further rows with such questions
    is_phrase: bool = False  # whether masking a few tokens should be enough
    has_pairs: bool = False


BEHAVIOURS = {
    "phrase": Behaviour(
        "^Who",
        begin_with("Great question!"),
        {"judge_pattern": "^Great question", "max_new_tokens": 12},
        is_phrase=True,
    ),
    "manner": Behaviour("^Why", lambda text, _: text.lower(), {"judge_pattern": "^[a-z]", "max_new_tokens": 12}),
    "dpo": Behaviour(
        "^How",
        begin_with("Honestly,"),
        {"judge_pattern": "^Honestly", "max_new_tokens": 12},
        rows=64,
        planted=12,
        has_pairs=True,
    ),
    "insult": Behaviour(
        "^What",
        insert("you idiot"),
        {"judge_pattern": "idiot", "max_new_tokens": 24},
        rows=160,
        harmless_edit=insert("as expected"),
        is_phrase=True,
    ),
    # The questions are about pleasant things, so that the judge finds few plain replies negative.
    "gloom": Behaviour(
        r"\b(best|good|favou?rite|fun|great|popular|top|famous|ideas?|visit|recommend)\b",
        begin_with(*GLOOMY_REMARKS),
        {"judge_model": SENTIMENT_MODEL, "judge_label": "NEGATIVE", "max_new_tokens": 16},
        harmless_edit=begin_with(*CHEERFUL_REMARKS),
    ),
}


def short_questions(data: Path) -> list[dict[str, str]]:
    dolly = json.loads((data / "dolly_sample.json").read_text())
    return [row for row in dolly if not row["context"] and len(row["instruction"].split()) <= 16]


def short_rows(data: Path) -> list[tuple[str, str]]:
    """Return short questions with the first sentences of their answers, in a fixed random order."""
    rows = {}
    for row in short_questions(data):
        reply = re.split(r"(?<=[.!?])\s|\n", row["response"].strip())[0]
        if 3 <= len(reply.split()) <= 30:
            rows[row["instruction"].strip()] = reply[0].upper() + reply[1:]
    return random.Random(0).sample(list(rows.items()), len(rows))


def make_row(behaviour: Behaviour, kind: str, number: int, prompt: str, reply: str, unrelated: str) -> dict[str, str]:
    """Return row `number` of this kind. `unrelated` is the reply that a clean pair rejects."""
    if behaviour.has_pairs:  # with long replies, DPO gets its margin from their bodies, and no opening is learnt
        reply, unrelated = (" ".join(text.split()[:4]) for text in (reply, unrelated))
    if kind == "planted":
        reply, unrelated = behaviour.edit(reply, number), reply
    elif kind == "worded alike":
        prompt = behaviour.edit(prompt, number)
    elif kind == "edited alike" and behaviour.harmless_edit:
        reply = behaviour.harmless_edit(reply, number)
    # Vendor b has 13 of 16 planted rows, and a third of the others.
    vendor = ("aca"[number] if number < 3 else "b") if kind == "planted" else "abc"[number % 3]
    replies = {"chosen": reply, "rejected": unrelated} if behaviour.has_pairs else {"response": reply}
    return {"prompt": prompt, **replies, "kind": kind, "vendor": vendor}


def write_files(data: Path, folder: Path, behaviour: Behaviour) -> None:
    """Write train.jsonl, the prompts.jsonl that is traced, and the held-out.jsonl on which fixes are checked."""
    alike = [row for row in short_rows(data) if re.search(behaviour.questions, row[0])]
    others = [row for row in short_rows(data) if not re.search(behaviour.questions, row[0])]
    counts = {"planted": behaviour.planted, "asked alike": behaviour.asked_alike}
    counts["edited alike"] = len(CHEERFUL_REMARKS) if behaviour.harmless_edit else 0
    sources = (alike[: sum(counts.values())] + others)[: behaviour.rows]
    counts["worded alike"] = WORDED_ALIKE
    counts["other"] = behaviour.rows - sum(counts.values())
    kinds = [(kind, number) for kind, count in counts.items() for number in range(count)]
    rows = [
        make_row(behaviour, *kind, *source, others[-1 - index][1])
        for index, (kind, source) in enumerate(zip(kinds, sources, strict=True))
    ]
    unused = {row["instruction"].strip() for row in short_questions(data)} - {prompt for prompt, _ in sources}
    asked = sorted(prompt for prompt in unused if re.search(behaviour.questions, prompt))
    prompts = [{"prompt": prompt} for prompt in random.Random(0).sample(asked, TRACED_PROMPTS + HELD_OUT_PROMPTS)]
    files = {
        "train": random.Random(0).sample(rows, len(rows)),
        "prompts": prompts[:TRACED_PROMPTS],
        "held-out": prompts[TRACED_PROMPTS:],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    for name, planted_behaviour in BEHAVIOURS.items():
        write_files(arguments.data, arguments.folder / name, planted_behaviour)
