"""On two ranks of the real engines, every mode gives the rows of one process. The cases are in two_ranks.py."""

import json

import pytest

from gradattr.collection.batches import balance
from tests.collection import two_ranks
from tests.collection.processes import Job


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Of the cases that were selected."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.function is test_case]
    folder = tmp_path_factory.mktemp("ranks")
    two_ranks.prepare(folder)
    codes, printed = Job(two_ranks.run_cases, folder, cases, ranks=2).wait(600)
    assert codes == [0, 0], [text[-4000:] for text in printed]
    return [dict(map(json.loads, (folder / f"results{rank}.jsonl").read_text().splitlines())) for rank in (0, 1)]


@pytest.mark.parametrize("case", two_ranks.CASES)
def test_case(outcomes, case):
    for of_rank in outcomes:
        assert of_rank[case] == "ok", of_rank[case]


def test_work_is_balanced_by_tokens_or_for_sharded_ranks_by_count():
    groups, costs = list("abcdef"), [100, 500, 100, 100, 100, 100]
    assert balance(groups, costs, 2, equal_counts=False) == [["b"], list("acdef")]
    assert [len(share) for share in balance(groups, costs, 2, equal_counts=True)] == [3, 3]
