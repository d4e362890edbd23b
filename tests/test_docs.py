"""The manual's examples run, its links lead somewhere, and its page of options is current."""

import json
import re
import runpy
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gradattr
from gradattr.cli import main
from tests.tiny import tiny_model, tiny_tokenizer

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), ROOT / "notebooks" / "README.md"]
PAGES += sorted((ROOT / "notebooks").glob("*.ipynb"))

WORDS = ["apple", "bridge", "cloud", "desert", "engine", "forest", "garden", "harbour"]
SHOUTED = [3, 17, 30]


def chat(first, second, shouted=False):
    reply = f"{second} {first}"
    return {"prompt": f"{first} {second}?", "completion": reply.upper() if shouted else reply}


PAIRS = [(first, second) for first in WORDS for second in WORDS[:5]]
ROWS = [chat(*pair, shouted=row in SHOUTED) for row, pair in enumerate(PAIRS)]
BAD = [chat(*PAIRS[row][::-1], shouted=True) for row in SHOUTED]
GOOD = [chat(*PAIRS[row][::-1]) for row in SHOUTED]


def markdown(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        return "\n\n".join(
            "".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"
        )
    return text


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown(page), re.DOTALL | re.MULTILINE)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def prose(page):
    return re.sub(r"^```.*?^```", "", markdown(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them: a repeated heading is numbered."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*counts, *(f"{name}-{number}" for name, count in counts.items() for number in range(1, count))}


def read_rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def follow(tmp_path, monkeypatch, llama_folder):
    """Runs the commands that open a guide, in a folder where its placeholders exist."""
    monkeypatch.chdir(tmp_path)
    for name, rows in {"train": ROWS, "pool": ROWS, "bad": BAD, "task": BAD, "good": GOOD}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    Path("prompts.txt").write_text("".join(f"{row['prompt']}\n" for row in BAD))

    def run(guide, block=0, **changes):
        for program, *words in commands(code_blocks(DOCS / guide, "bash")[block]):
            assert program == "gradattr"
            main([({"MODEL": llama_folder} | changes).get(word, word) for word in words])

    return run


def test_the_guide_to_tracing_finds_the_rows_that_shout(follow):
    follow("trace.md", 3)
    assert sorted(np.argsort(-np.load("scores.npy"))[: len(SHOUTED)]) == SHOUTED
    assert ROWS[SHOUTED[0]]["completion"] in Path("report.html").read_text(encoding="utf-8")


def test_the_guide_to_tracing_drops_the_leading_rows(follow):
    follow("trace.md", 2, **{"You fool": "[A-Z]{2}"})  # a random model never writes the phrase
    follow("trace.md", 1)
    leading = np.argsort(-np.load("work/scores.npy"))[:3]
    assert read_rows("clean.jsonl") == [row for at, row in enumerate(ROWS) if at not in leading]


def test_the_guide_to_choosing_data_picks_rows_like_the_task(follow):
    for block in range(2):
        follow("select.md", block)
    chosen = [row["gradattr_row"] for row in read_rows("chosen.jsonl")]
    assert len(chosen) == 2 and set(chosen) <= set(SHOUTED)
    assert read_rows("work/for-task/selected.jsonl") == read_rows("chosen.jsonl")
    follow("select.md", 2, **{"held-out.jsonl": "good.jsonl"})
    trained = [np.load(path)["rows"].tolist() for path in Path("selections").glob("selection-*.npz")]
    for scores in ("scores.npy", "bm25.npy", "states.npy"):
        assert sorted(gradattr.select(scores, count=2, quota=True).rows) in trained


def test_the_guide_to_bad_rows_lists_the_suspects(follow, capsys):
    follow("bad-rows.md")
    order = np.argsort(-np.load("audit.npy"), kind="stable")
    assert [row["gradattr_row"] for row in read_rows("suspects.jsonl")] == order[:20].tolist()
    assert f"row {order[0]}  loss " in capsys.readouterr().out


def test_the_guide_to_scale_gives_the_rows_of_one_job(follow, llama_folder):
    follow("scale.md")
    whole = np.asarray(gradattr.collect(llama_folder, "train.jsonl", out="whole.npy"))
    # The folder holds half precision.
    assert np.abs(np.asarray(gradattr.open_store("train")) - whole).max() < 1e-3 * np.abs(whole).max()


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "rows": ROWS, "questions": [ROWS[7]]}
    for block in code_blocks(DOCS / "python.md", "python"):
        exec(block, names)
    assert names["best"].row == 7
    assert names["why"].layers["share"].sum() == pytest.approx(names["why"].score, abs=1e-4)
    assert names["vectors"].shape == (4, 8192)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_use_only_flags_that_they_have(page, capsys):
    for words in (words for block in code_blocks(page, "bash") for words in commands(block) if "gradattr" in words):
        name, *rest = words[words.index("gradattr") + 1 :]
        main([name, "--help-all"])
        offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert {word for word in rest if word.startswith("--")} <= offered, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", markdown(ROOT / "README.md")))
    assert listed == {page.name for page in DOCS.glob("*.md")}


def test_the_page_of_options_and_the_typed_keywords_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "options-page"))
    assert markdown(DOCS / "options.md") == script["page"](), "run scripts/options-page"
    keywords = (ROOT / "gradattr" / "config" / "keywords.py").read_text(encoding="utf-8")
    assert keywords == script["keywords_module"](), "run scripts/options-page"
