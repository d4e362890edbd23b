import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradattr import GradattrError
from gradattr.data import RowOptions, open_rows
from tests.data.support import examples_of, jsonl, read, user, written

ROWS = [{"prompt": "Où, là?", "completion": "NA"}, {"prompt": 'two\n"lines"', "completion": "007"}]
CSV = 'prompt,completion\n"Où, là?",NA\n"two\n""lines""",007\n'
AWKWARD = st.text(st.sampled_from("ab é日\n\t,;|\"'\\[]{}:\u2028\x85"), max_size=12)
TABLES = st.lists(st.fixed_dictionaries({"prompt": AWKWARD.map("p{}".format), "completion": AWKWARD}), min_size=1)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


def places(source, **options):
    return [(row.source, row.line) for row in open_rows(source, RowOptions(**options))]


@given(TABLES, st.sampled_from(",;\t|"), ENCODINGS, st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_any_table_comes_back_as_written(folder, rows, delimiter, encoding, line_end, titled):
    text = io.StringIO()
    text.write("My data" + line_end * 2 if titled else "")
    writer = csv.DictWriter(text, ["prompt", "completion"], delimiter=delimiter, lineterminator=line_end)
    writer.writeheader()
    writer.writerows(rows)
    try:
        assert read(written(folder / "a.csv", text.getvalue().encode(encoding))) == rows
    except GradattrError:  # only a cell with a line that looks like a row is ambiguous
        assert any("\n" in cell and delimiter in "".join(row.values()) for row in rows for cell in row.values())


@given(st.lists(VALUES, min_size=1), st.sampled_from([None, 0, 2]), st.booleans(), ENCODINGS, st.integers(40, 90))
def test_any_json_comes_back_as_written(folder, extras, indent, as_array, encoding, block):
    rows = [{"text": "t", "extra": extra} for extra in extras]
    parts = [json.dumps(part, indent=indent, ensure_ascii=False) for part in ([rows] if as_array else rows)]
    with pytest.MonkeyPatch.context() as patch:
        longest = max(len(json.dumps([row], indent=indent)) for row in rows)
        patch.setattr("gradattr.data.formats.json_files.MAX_ROW_CHARACTERS", block + longest)
        assert read(written(folder / "a.json", "\n".join(parts).encode(encoding))) == rows


@given(
    st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.txt"]), st.integers(0, 150), st.binary(max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_refused_cleanly(folder, name, at, junk, cut):
    whole = {"a.json": json.dumps(ROWS, indent=1), "a.csv": CSV}.get(name, jsonl(ROWS)).encode()
    path = written(folder / name, whole[:at] + junk + (b"" if cut else whole[at:]))
    try:
        assert len(examples_of(path)) >= 1
    except GradattrError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.json", jsonl(ROWS)),
        ("array.jsonl", json.dumps(ROWS)),
        ("wrapped.json", json.dumps({"data": ROWS}, indent=2)),
        ("no-suffix", jsonl(ROWS)),
        ("BLANKS.JSONL", "\r\n" + jsonl(ROWS).replace("\n", "\r\n \r\n")),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())),
        ("a.jsonl.bz2", bz2.compress(jsonl(ROWS).encode())),
        ("fast.jsonl.bz2", bz2.compress(jsonl(ROWS).encode(), 1)),
        ("packed.jsonl", gzip.compress(jsonl(ROWS).encode())),
        ("unpacked.jsonl.gz", jsonl(ROWS)),
        ("a.csv.xz", lzma.compress(CSV.encode())),
        ("windows.csv", CSV.replace("\n", "\r\n").encode("cp1252")),
        ("excel.csv", 'sep=;\nprompt;completion;;\nOù, là?;NA;;\n;;;\n"two\n""lines""";007;;\n'),
        ("titled.csv", "Exported by,Ada\n,\n" + CSV),
        ("spaced.csv", 'prompt, completion\n"Où, là?", NA\n"two\n""lines""", 007'),
    ],
    ids=lambda value: value if "\n" not in str(value) and len(value) < 20 else "",
)
def test_ordinary_files_give_the_clean_rows(tmp_path, name, content):
    path = written(tmp_path / name, content)
    assert read(path) == ROWS
    assert open_rows(path, RowOptions()).fingerprint() == examples_of(ROWS).record()["fingerprint"]


@pytest.mark.parametrize("text", ["mañana señor", "café", "It’s “fine” – £5", "não é só", "½ × 3° ±"])
def test_a_short_western_file_is_not_taken_for_another_script(tmp_path, capsys, text):
    assert read(written(tmp_path / "a.csv", f"text\n{text}\n".encode("cp1252"))) == [{"text": text}]
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_json_values_are_those_that_python_reads(tmp_path, form):
    row = '{"text": "a", "x": [123456789012345678901234567890, 0.1, 1E2, 1e400, NaN, -Infinity, "b\\ud800c"]}'
    assert repr(read(written(tmp_path / "a.json", form % row))) == repr([json.loads(row)])


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 300), tmp_path / "a.parquet", row_group_size=100)
    assert read(tmp_path / "a.parquet") == ROWS * 300


def test_tab_separated_cells_may_hold_bare_quotes(tmp_path):
    path = written(tmp_path / "a.tsv", 'prompt\tcompletion\n"Hi" means?\t5" tall\n')
    assert read(path) == [{"prompt": '"Hi" means?', "completion": '5" tall'}]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize(
    "lines",
    [
        ['Say a|"Hello', "Say b|Fine", 'How tall?|6 feet 2"'],
        ['"Hello|a', 'Six feet 2"|b'],
        ['a|"Hello', "", "a short row", 'b|2"'],
        ['a|"Hello', *["b|c"] * 2000, 'd|2"'],
    ],
    ids=lambda value: "",
)
def test_stray_quotes_merge_no_rows(tmp_path, name, lines):
    text = "\n".join(["prompt|completion", "first|row", *lines, "last|row\n"])
    path = written(tmp_path / name, text.replace("|", "\t" if name == "a.tsv" else ","))
    with pytest.raises(GradattrError, match=f"{name}, line 3"):
        read(path, keep_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "content", "cell"),
    [
        ("prose.csv", 'prompt,completion\na,"Dear Bo\nWell, hello"\n', "Dear Bo\nWell, hello"),
        ("code.tsv", 'prompt\tcompletion\na\t"def f():\n\treturn 1"\n', "def f():\n\treturn 1"),
        ("quoted.csv", 'prompt,completion\na,"Sum\n1,000"\nb,"c, d"\n', "Sum\n1,000"),
        ("header.tsv", '"prompt"\t"completion"\na\t"b\nc\td"\n', "b\nc\td"),
    ],
)
def test_a_cell_of_several_lines_is_not_taken_for_rows(tmp_path, name, content, cell):
    assert read(written(tmp_path / name, content))[0]["completion"] == cell


def test_stray_quotes_merge_no_rows_in_a_single_column(tmp_path):
    rows = 'first\n"Hello\nsecond\n6 feet 2"\n'
    with pytest.raises(GradattrError, match="a.tsv, line 3"):
        read(written(tmp_path / "a.tsv", "text\n" + rows))
    assert read(written(tmp_path / "b.tsv", '"text"\n' + rows)) == [
        {"text": "first"},
        {"text": "Hello\nsecond\n6 feet 2"},
    ]


def test_flags_help_to_find_the_header(tmp_path):
    path = written(tmp_path / "a.csv", "Survey, 2024\nQ;A\nwhy, though;answer\n")
    assert read(path, prompt_column="q", response_column="a") == [{"Q": "why, though", "A": "answer"}]


def test_text_by_line_paragraph_or_file(tmp_path, capsys):
    path = written(tmp_path / "a.txt", "\n one\r\ntwo\n \n\nthree\n")
    assert read(path) == [{"text": " one"}, {"text": "two"}, {"text": "three"}]
    assert "3 blank lines" in capsys.readouterr().err
    assert read(path, text_rows="paragraph") == [{"text": " one\ntwo"}, {"text": "three"}]
    assert read(path, text_rows="file") == [{"text": "\n one\ntwo\n \n\nthree"}]


def test_rows_remember_their_file_and_line(tmp_path):
    files = [
        written(tmp_path / "a.csv", "Title\n" + CSV + "x,y\n"),
        written(tmp_path / "b.json", json.dumps(ROWS, indent=1)),
        written(tmp_path / "c.jsonl", "\n" + jsonl(ROWS)),
    ]
    expected = [(0, 3), (0, 4), (0, 6), (1, 2), (1, 6), (2, 2), (2, 3)]
    for source in (files, list(map(str, files)), ",".join(map(str, files)), tmp_path, f"{tmp_path}/*.*"):
        assert places(source) == expected
    assert places(files, limit=4) == expected[:4]
    examples = examples_of(files)
    assert list(zip(examples.source, examples.line, strict=True)) == expected
    assert [source["path"] for source in examples.record()["sources"]] == list(map(str, files))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", r"a\.\w+"),
        ("a.txt.bz2", bz2.compress(b""), r"a\.\w+"),
        ("a.csv", "prompt,completion\n", r"a\.\w+"),
        ("a.jsonl", jsonl(ROWS) + '{"prompt": \n', "line 3"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .*'text'"),
        ("a.jsonl", '{"text": "a"}\n7\n', "line 2"),
        ("a.jsonl", '{"text": "a\\ud800"}', "line 1: .*Unicode"),
        ("a.jsonl", '{"text": "é"}\n'.encode() + b'{"text": "caf\xe9"}', "line 2: .*'caf'"),
        ("a.json", '[{"text": "a"},\n{"text": "a", "text": "b"}]', "line 2: .*'text'"),
        ("a.json", "[ ]", r"a\.\w+"),
        ("a.json", json.dumps(ROWS)[:-1], "line 1"),
        ("a.json", json.dumps(ROWS) * 2, "line 1"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + "Total: 2\n", "line 5: 1 cell"),
        ("a.csv", CSV + '"open,b\nc,d\n', "line 5: .*quot"),
        ("a.csv", CSV * 2, "line 5: .*header"),
        ("a.csv", "\n" * 30 + CSV, "header.* 20 "),
        ("a.csv", "text,text\na,b\n", "line 1: .*'text'"),
        ("a.csv", "text\nпривет\n".encode("cp1251"), "UTF-8"),
        ("a.jsonl", '{"text": "In Japanese, it is こんにちは"}'.encode("shift_jis"), "UTF-8"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-9], "a.jsonl.gz"),
        ("a.parquet", "text", "a.parquet"),
        ("a.xlsx", b"PK\x03\x04\x14\0\x06\0\x08\0\0\0", "a.xlsx"),
        ("a.doc", "hello", "a.doc.*jsonl"),
    ],
    ids=lambda value: "",
)
def test_faults_are_named(tmp_path, name, content, message):
    with pytest.raises(GradattrError, match=message):
        examples_of(written(tmp_path / name, content))


def test_a_mistyped_name_is_never_taken_for_text(tmp_path):
    path = written(tmp_path / "train.jsonl", jsonl(ROWS))
    with pytest.raises(GradattrError, match="trian.jsonl.*train.jsonl"):
        read([str(path), str(tmp_path / "trian.jsonl")])


@pytest.mark.parametrize("form", ['{"text": "%s"}', '[{"text": "%s"}]', 'text\n"%s"', "%s"], ids=lambda value: "")
def test_an_overlong_row_is_refused(tmp_path, form):
    name = {"{": "a.jsonl", "[": "a.json", "t": "a.csv", "%": "a.txt"}[form[0]]
    path = written(tmp_path / name, gzip.compress((form % ("x" * (16_000_001))).encode(), 1))
    with pytest.raises(GradattrError, match="16,000,000"):
        read(path)


@pytest.mark.parametrize("depth", [64, 200_000])
@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_deep_nesting_is_refused(tmp_path, depth, form):
    path = written(tmp_path / "a.json", form % ('{"text": "a", "x": ' + "[" * depth + "]" * depth + "}"))
    with pytest.raises(GradattrError, match="nested.* 64"):
        read(path)


def test_an_endless_conversation_is_refused():
    with pytest.raises(GradattrError, match="1,000"):
        examples_of([{"messages": [user("a")] * 1_001}])
