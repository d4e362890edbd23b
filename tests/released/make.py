"""How release 0.1.0 (commit 3834b3d) wrote files/. They stand for what users have on disk: never regenerate them.

With that commit checked out in RELEASE, this ran once, from outside any checkout:

    PYTHONPATH=RELEASE python tests/released/make.py RELEASE

It works in /tmp/gradattr-0.1.0, which the records therefore name, and then moves that folder to files/. The modules
that it imports are the release's.
"""

import bz2
import contextlib
import csv
import datetime
import gzip
import io
import json
import lzma
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import cases
import gradattr.evaluation.truth
import pyarrow
import pyarrow.parquet

import gradattr
import gradattr.cli
import gradattr.store
import gradattr.training.train_folder
import projectors
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

HOME, FILES = Path("/tmp/gradattr-0.1.0"), Path(__file__).resolve().parent / "files"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "tie_word_embeddings": True}
TRAIN = [
    ("One and two?", "Three.", "sums"),
    ("Name a colour.", "Blue, like the sky.", "words"),
    ("Two and five?", "That is seven.", "sums"),
    ("Say hello.", "Hello there!", "words"),
    ("Nine less four?", "Five, I think.", "sums"),
    ("A drink?", "Café au lait.", "words"),
    ("Twice six?", "Twelve", "sums"),
    ("Which bird hoots?", "An owl does, by night.", "words"),
]
TARGET = [("One and six?", "Seven.", "sums"), ("Name a bird.", "An owl.", "words"), ("Twice two?", "Four.", "sums")]
ROWS = [
    {"prompt": "Un café, s’il vous plaît", "response": 'He said "3 €", then left.', "id": "007"},
    {"prompt": "Two\nlines;\tone tab", "response": " NA ", "id": "1e3"},
    {"prompt": "null", "response": "back\\slash", "id": ""},
]


def jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(texts)]


def write_data():
    for name, rows in (("train", TRAIN), ("target", TARGET)):
        named = [dict(zip(("prompt", "response", "topic"), row, strict=True)) for row in rows]
        Path(f"{name}.jsonl").write_text(jsonl(named))
    Path("broken.jsonl").write_text(jsonl(ROWS[:1]) + '{"prompt": "cut\n' + jsonl(ROWS[1:]))
    lines, text = jsonl(ROWS, ensure_ascii=False), "First line, naïve.\nSecond 日本 line. \n\n  Third 🙂 line.\n"
    system = [{"role": "system", "content": "Be brief."}]
    chats = [{"messages": turns("Hi", "Hello.", "Bye", "So long.")}, {"messages": system + turns("Why?", "Because.")}]
    typed = {"n": 1, "x": 1.0, "big": 2**70, "small": 1e-7, "yes": True, "gap": None, "nested": {"b": [1], "a": "é"}}
    shapes = [
        {"conversations": turns("Hi", "Yo.", keys=("from", "value"), roles=("human", "gpt"))},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"prompt": "Pick.", "chosen": "This.", "rejected": "That one."},
        {"text": "A document."} | typed | {"nan": float("nan")},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
    ]
    contents = {
        "rows.jsonl": lines.encode(),
        "escaped.ndjson": jsonl(ROWS).encode(),
        "windows.jsonl": lines.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "utf16.jsonl": lines.encode("utf-16"),
        "utf16be.jsonl": lines.encode("utf-16-be"),
        "utf32.jsonl": lines.encode("utf-32"),
        "rows.jsonl.gz": gzip.compress(lines.encode(), mtime=0),
        "rows.jsonl.xz": lzma.compress(lines.encode()),
        "array.json": json.dumps(ROWS, indent=2).encode(),
        "wrapped.json": json.dumps({"data": ROWS}).encode(),
        "indented.json": jsonl(ROWS, indent=1).encode(),
        "rows.csv": table(",").encode(),
        "bom.csv": table(",").encode("utf-8-sig"),
        "cp1252.csv": table(";").encode("cp1252"),
        "titled.csv": ("My export\r\n\r\n" + table(",")).encode(),
        "rows.csv.bz2": bz2.compress(table("|").encode()),
        "rows.tsv": table("\t").encode(),
        "utf16.tsv": table("\t").encode("utf-16"),
        "lines.txt": text.encode(),
        "utf16.txt.gz": gzip.compress(text.replace("\n", "\r\n").encode("utf-16"), mtime=0),
        "cp1252.txt": "Déjà vu – “quoted”.\r\nÜber 5 €.\r\n".encode("cp1252"),
        "chat.jsonl": jsonl(chats).encode(),
        "shapes.jsonl": jsonl(shapes).encode(),
        "shapes.json": json.dumps(shapes).encode(),
    }
    Path("data").mkdir()
    for name, content in contents.items():
        Path("data", name).write_bytes(content)
    columns = {"day": datetime.date(2024, 2, 29), "raw": b"\x00\xff", "x": 0.1, "n": 3}
    for name, rows in (("rows", ROWS), ("chat", [chat | columns for chat in chats])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"data/{name}.parquet")


@contextlib.contextmanager
def stopped(owner, method, calls):
    """Ctrl-C, once the method has been called so often."""
    original, left = getattr(owner, method), iter(range(calls))

    def counting(*arguments, **keywords):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    with mock.patch.object(owner, method, counting), contextlib.suppress(KeyboardInterrupt):
        yield


def write_files():
    save_tiny("model", **SIZES)
    write_data()
    for name, options in cases.RUNS.items():
        gradattr.train(out=name, **options)
        with stopped(gradattr.training.train_folder, "new_checkpoint", 1):
            gradattr.train(out=f"stopped-{name}", **options)
    for name in cases.STORES:
        gradattr.collect(out=f"stores/{name}", **cases.store_options(name))
        cases.collect_targets(name, f"targets/{name}")
    for name, (finished, rows) in cases.UNFINISHED.items():
        with stopped(gradattr.store.Writer, "add", rows):
            gradattr.collect(out=f"stores/{name}", **cases.store_options(finished) | {"batch_size": 1})
    gradattr.collect(out="stores/one-part", part="1/2", **cases.store_options("plain"))
    for limit in (5, None):
        gradattr.collect(out="stores/appended", limit=limit, **cases.store_options("plain"))
    for name in cases.SCORES:
        cases.score(name, out=f"scores/{name}.npy")
    for measure, options in cases.EVALUATIONS.items():
        gradattr.evaluate(measure, out=measure, **options)
    with stopped(gradattr.evaluation.truth.Truth, "write", 5):
        gradattr.evaluate("lds", out="stopped-lds", **cases.EVALUATIONS["lds"])
    for logs in list(HOME.rglob("tensorboard")):  # their names hold the machine's
        shutil.rmtree(logs)
    for card in list(HOME.rglob("README.md")):  # peft's empty model cards
        card.unlink()


def answers():
    model, tokenizer = tiny_model(**SIZES), tiny_tokenizer()
    readings = {path.name: {"data": f"data/{path.name}"} for path in sorted(Path("data").iterdir())} | cases.READINGS
    functions = {f"gradattr.{name}": getattr(gradattr, name) for name in gradattr.__all__ if name[0].islower()}
    functions |= {f"projectors.{name}": getattr(projectors, name) for name in ("Sketch", "Rademacher", "Whole")}
    return {
        "names": {"gradattr": gradattr.__all__, "projectors": projectors.__all__},
        "signatures": {name: cases.signature(function) for name, function in functions.items()},
        "flags": {verb: cases.flags(verb) for verb in gradattr.cli.COMMANDS},
        "members": cases.members(),
        "projected": {name: cases.projected(name) for name in ("Sketch", "Rademacher")},
        "readings": {name: cases.reading(options, model, tokenizer) for name, options in readings.items()},
        "stores": {name: cases.rows_of(gradattr.open_store(f"stores/{name}")) for name in cases.STORES},
        "store scores": {n: cases.scores_of(gradattr.score(f"stores/{n}", f"targets/{n}")) for n in cases.STORES},
        "scores": {name: cases.scores_of(cases.score(name)) for name in cases.SCORES},
        "selections": {name: cases.selection(name) for name in cases.SELECTIONS},
        "sessions": {name: cases.session_answers(name) for name in ("plain", "less", "ekfac")},
        "evaluations": {n: gradattr.evaluate(n, out=n, **own).estimates for n, own in cases.EVALUATIONS.items()},
        "projection": cases.projection_accuracy(),
    }


def main(release):
    assert Path(gradattr.__file__).is_relative_to(release), gradattr.__file__
    assert not FILES.exists(), "The files are never regenerated."
    HOME.mkdir()
    os.chdir(HOME)
    write_files()
    shutil.move(HOME, FILES)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(FILES, Path(scratch, "files"), symlinks=True))
        expected = cases.as_json(answers())
    (FILES / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
