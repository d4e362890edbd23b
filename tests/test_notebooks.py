"""The notebooks run, with a tiny model and few rows in their settings, and are saved fit to read."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

# For each notebook, its settings without MODEL and OUT, and what must hold once it has run.
REDUCED = {
    "1_from_data_to_influence": (
        """
from gradattr.data import SAMPLE_TARGET, SAMPLE_TRAIN
ADAPTER, DATA, TARGETS, GROUP, PROMPT, REPLY = None, SAMPLE_TRAIN, SAMPLE_TARGET, "topic", "Why?", "Because."
""",
        """
assert best.shape == (5, 4) and why.row == found.top()[0].row
assert abs(why.score - found.top()[0].score) < 5 * found.top()[0].error
assert max(totals.values()) - min(totals.values()) < 1e-4
""",
    ),
    "2_choosing_training_data": (
        """
POOL, TASK, HELD_OUT = made_rows(12), made_rows(2, ["task"]), made_rows(2, ["task"])
GROUP, COUNT, RANDOM_PICKS, CHAT_FORMAT = "source", 3, 1, "auto"
TRAINING = {"lr": 1e-2, "epochs": 2}
""",
        """
assert [row["gradattr_group"] for row in picks["gradients"]] == ["target 0", "target 1", "target 0"]
assert losses.notna().all() and len(losses) == 4 and losses.nunique() >= 3
""",
    ),
    "3_tracing_a_behaviour": (
        """
from importlib.resources import files
from pathlib import Path
sample, DATA = files("gradattr") / "sample/tutorial", "train.jsonl"
Path(DATA).write_text("".join((sample / DATA).read_text().splitlines(keepends=True)[:12]))
PROMPTS, OTHER_PROMPTS = sample / "prompts.txt", sample / "other-prompts.txt"
REPLIES = {"judge_pattern": "[A-Z]", "max_new_tokens": 6}
""",
        """
assert 0 < result.rate < 1 and len(open(result.clean).readlines()) == 12 - len(result.rows)
assert len(open(result.masked).readlines()) == 12
assert {"all rows", str(result.masked), "random"} < check.estimates.keys()
""",
    ),
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(cell):
    """The kinds of output that a cell has, apart from progress messages."""
    return [sorted(output.get("data", ["text"])) for output in cell.outputs if output.get("name") != "stderr"]


def test_every_notebook_is_run():
    assert [path.stem for path in NOTEBOOKS] == list(REDUCED)


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, since importing takes longer than running them. Each starts with no variables."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("name", REDUCED)
def test_a_notebook_runs_on_another_model(name, kernel, llama_folder, tmp_path):
    path = NOTEBOOKS[0].with_stem(name)
    notebook, saved = nbformat.read(path, as_version=4), nbformat.read(path, as_version=4)
    settings, checks = REDUCED[name]
    (cell,) = [cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ())]
    cell.source = f"MODEL, OUT = {llama_folder!r}, 'out'{settings}"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    afresh = f"import gc, os; gc.freeze(); os.chdir({str(tmp_path)!r})\n%reset -f"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(afresh))
    client = NotebookClient(notebook, km=kernel, timeout=600, coalesce_streams=True)
    try:
        client.execute()
    finally:
        if client.kc:
            client.kc.stop_channels()
    assert list(map(shown, code_cells(notebook)[1:-1])) == list(map(shown, code_cells(saved)))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    pictures = [output.get("data", {}).pop("image/png", None) for output in outputs]
    assert any(pictures) and any("text/html" in output.get("data", {}) for output in outputs)
    assert not re.findall(r"(?<![\w<./-])/\w+/\S*", json.dumps(outputs)), "an absolute path is shown"
    assert path.stat().st_size < 500_000
