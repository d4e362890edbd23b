import re
from dataclasses import replace
from itertools import product

import pytest

from gradattr import GradattrError
from gradattr.store.compare import check_comparable
from tests.store.making import make_header

PROJECTION = make_header().projection


def refusal(train, target):
    try:
        check_comparable(train, target, "A", "B")
    except GradattrError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "target, named",
    [
        (make_header(checkpoint={"weights": "w2", "name": "big"}), ["weights", "w1", "tiny", "w2", "big"]),
        (make_header(checkpoint={"adapter": "a1"}), ["adapter", "a1"]),
        (make_header(checkpoint={"variant": {"type": "llama", "rope": 2}}), ["rope", "2"]),
        (make_header(seed=3), ["--seed", "0", "3"]),
        (make_header((4,)), ["--proj-dim", "[8]", "[4]"]),
        (make_header(kind="rademacher"), ["--projector", "sketch", "rademacher"]),
        (make_header(features="hidden-last"), ["--features", "gradient", "hidden-last"]),
        (make_header(projection=replace(PROJECTION, version=2)), ["version", "1", "2"]),
        (make_header(projection=replace(PROJECTION, layouts=("other",))), ["layout8", "other"]),
        (make_header(parameters=(("a.weight", (3, 4)),)), ["a.weight", "[4, 3]", "[3, 4]"]),
    ],
)
def test_a_difference_is_shown_with_both_values_and_a_remedy(target, named):
    _, difference, remedy = refusal(make_header(), target).splitlines()
    assert all(value in difference for value in named) and "--like A" in remedy


def test_what_leaves_inner_products_alone_may_differ():
    other = make_header((4, 8), number_format="float16", data={}, fixed={}, checkpoint={"name": "moved"})
    assert refusal(make_header(), other) is None
    assert refusal(make_header(kind="none"), make_header(kind="none", seed=5)) is None


def test_only_legal_pairs_of_transforms_are_compared():
    legal = {("none", "none"), ("adam", "none"), ("less", "none"), ("sign", "none"), ("rms", "rms")}
    for pair in product(("none", "adam", "less", "sign", "rms"), repeat=2):
        states = [{"optimizer": None if name in ("none", "sign") else "o1"} for name in pair]
        message = refusal(*(make_header(transform=n, checkpoint=s) for n, s in zip(pair, states, strict=True)))
        assert message is None if pair in legal else "--transform" in message
    first, second = (make_header(transform="rms", checkpoint={"optimizer": name}) for name in ("o1", "o2"))
    assert re.search("o1.*o2", refusal(first, second))
