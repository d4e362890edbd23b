"""`trace` under torchrun gives the result of one process."""

from pathlib import Path

import numpy as np
import pytest

from gradattr.cli import main
from tests.launch import launch


@pytest.mark.parametrize("method", [[], ["--transform", "kfac", "--proj-dim", "4096"]], ids=["unrolled", "checkpoint"])
def test_two_ranks(case, method):
    words = ["trace", "--model", case.gentle, "--data", case.data, "--prompts", case.asked["prompts"], *method]
    words = [*map(str, words), "--max-new-tokens", "5", "--judge-pattern", "N"]
    assert launch("-m", "gradattr", *words, "--out", "two", timeout=240).stdout.count("Cause:") == 1
    main([*words, "--out", "one"])
    np.testing.assert_allclose(np.load("two/scores.npy"), np.load("one/scores.npy"), rtol=1e-2, atol=1e-3)
    assert Path("two/masked.jsonl").read_text() == Path("one/masked.jsonl").read_text()
