import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.parametrize("name", ["s", "s.npy"])


def run(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.store.crashing", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return int(result.stdout)


@pytest.mark.parametrize("scenario", ["fresh", "overwrite", "append", "repair"])
def test_a_kill_at_every_change_to_the_disk_can_be_resumed(tmp_path, name, scenario):
    assert run(tmp_path, name, scenario) >= 4  # kills that really happened; the program checks each result


def test_parts_that_start_together_make_one_store(tmp_path, name):
    assert run(tmp_path, name, "race") == 5


def test_a_killed_writer_leaves_no_lock(tmp_path, name):
    assert run(tmp_path, name, "orphan") == 6
