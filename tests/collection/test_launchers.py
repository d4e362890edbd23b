"""The real launchers: a torchrun on each of two nodes, which are folders on loopback, and the SLURM script."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradattr import cli
from tests.collection.processes import (
    COMMAND_LINE,
    ONE_CPU_THREAD,
    ROWS,
    Job,
    assert_same_store,
    collect_words,
    free_port,
    torchrun,
    wait_for,
    write_rows,
)
from tests.launch import ROOT, kill_with_children

ENVIRONMENT = os.environ | ONE_CPU_THREAD | {"PYTHONPATH": str(ROOT)}
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
MISHAP = """
import os, pathlib, time, torch
from gradattr import cli
from tests.collection.processes import at_batch, throw
if os.environ["RANK"] == "{rank}":
    at_batch(1, lambda: {action})
cli.main()
"""


@pytest.fixture
def nodes(tmp_path):
    """Each has its own copy of the data, and neither sees the other's files."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
        write_rows(folder / "rows.jsonl")
    return folders


def node_flags(nodes):
    port = free_port()
    return [
        ["--nnodes=2", "--nproc-per-node=1", f"--master-port={port}", f"--node-rank={number}"]
        for number in range(len(nodes))
    ]


def as_typed(nodes, *program):
    """The exit code and output of a new interpreter on each node."""
    processes = []
    try:
        for node, flags in zip(nodes, node_flags(nodes), strict=True):
            with open(node / "log", "w") as log:
                words = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *flags, *program]
                processes.append(subprocess.Popen(words, cwd=node, env=ENVIRONMENT, stdout=log, stderr=log))
        codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                kill_with_children(process.pid)
    return codes, [(node / "log").read_text(errors="replace") for node in nodes]


def launchers(nodes, *program):
    return [Job(torchrun, [*flags, *program], node) for node, flags in zip(nodes, node_flags(nodes), strict=True)]


def ended(jobs):
    codes, printed = zip(*[(code, text) for (code,), (text,) in map(Job.wait, jobs)], strict=True)
    # torchrun prints a traceback of its own whenever a rank fails.
    assert not any(f'File "{Path(cli.__file__).parent}' in text for text in printed), printed
    return codes, printed


def test_two_nodes_collect_rows_and_targets(llama_folder, nodes, tmp_path):
    words = collect_words(llama_folder, "rows.jsonl", "train.npy", "--target", "rows.jsonl", "--batch-tokens", 80)
    codes, printed = as_typed(nodes, "-m", "gradattr", *words, "--parallel", "fsdp")
    # One node's torchrun may log a traceback of its own, if the other's leaves their exit barrier first.
    ours = [line for text in printed for line in text.splitlines() if "elastic/agent/server/api.py:" not in line]
    assert not any("Traceback" in line for line in ours), printed
    assert codes == [0, 0] and "train.npy" in printed[0] and "train.npy" not in printed[1], printed
    cli.main(collect_words(llama_folder, nodes[0] / "rows.jsonl", tmp_path / "clean"))
    for name in ("train.npy", "target.npy"):
        assert_same_store(nodes[0] / name, tmp_path / "clean")
    assert sorted(path.name for path in nodes[1].iterdir()) == ["log", "rows.jsonl"]


def test_a_file_missing_on_one_node_ends_both(llama_folder, nodes):
    (nodes[1] / "rows.jsonl").unlink()
    codes, printed = ended(launchers(nodes, COMMAND_LINE, *collect_words(llama_folder, "rows.jsonl", "train")))
    errors = [next(line for line in text.splitlines() if line.startswith("gradattr: error")) for text in printed]
    assert all(codes) and "Rank 1" in errors[0] and all("rows.jsonl" in error for error in errors)


@pytest.mark.parametrize("mishap", ["an error", "SIGTERM"])
def test_one_node_stopping_in_mid_batch_ends_both(llama_folder, nodes, tmp_path, capsys, mishap):
    failing = mishap == "an error"
    action = "throw(torch.OutOfMemoryError())" if failing else "(pathlib.Path('paused').touch(), time.sleep(300))"
    (script := tmp_path / "mishap.py").write_text(MISHAP.format(rank=int(failing), action=action))
    words = collect_words(llama_folder, "rows.jsonl", "train", "--batch-size", 1)
    jobs = launchers(nodes, script, *words, "--parallel", "zero" if failing else "ddp")
    if not failing:
        (first,) = jobs[0].processes
        wait_for(nodes[0] / "paused", first.is_alive)
        os.kill(first.pid, signal.SIGTERM)
    codes, printed = ended(jobs)
    assert all(codes) and "rank" in printed[not failing], printed
    assert ("--max-length" if failing else "finished rows are kept") in printed[failing], printed
    cli.main(collect_words(llama_folder, nodes[0] / "rows.jsonl", nodes[0] / "train"))
    assert f"{ROWS - 2} of {ROWS} rows to compute" in capsys.readouterr().err


def test_the_slurm_script_collects_its_part(llama_folder, tmp_path):
    data = write_rows(tmp_path / "rows with a space.jsonl")
    words = collect_words(llama_folder, data, tmp_path / "train")
    cli.main([*words, "--part", "1/2"])
    slurm = {"SLURM_ARRAY_TASK_ID": "2", "SLURM_ARRAY_TASK_MAX": "2"}
    command = ["bash", ROOT / "configs/slurm/collect_array.sh", *words[1:]]
    done = subprocess.run(command, env=ENVIRONMENT | slurm, capture_output=True, text=True)
    assert done.returncode == 0 and f"{ROWS // 2} of {ROWS} rows to compute" in done.stderr, done.stderr
    cli.main(collect_words(llama_folder, data, tmp_path / "clean"))
    assert_same_store(tmp_path / "train", tmp_path / "clean")
