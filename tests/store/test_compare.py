from dataclasses import replace
from itertools import product

import pytest

from gradattr import GradattrError
from gradattr.store import require_comparable
from tests.store.making import make_header

PROJECTION = make_header().projection


def refusal(train, target):
    try:
        require_comparable(train, target, "A", "B")
    except GradattrError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "target, line",
    [
        (make_header(checkpoint={"weights": "w2", "name": "big"}), "weights: w1 (tiny) in A, but w2 (big) in B"),
        (make_header(checkpoint={"adapter": "a1"}), "adapter: none in A, but a1 in B"),
        (make_header(checkpoint={"variant": {"type": "llama", "rope": 2}}), "rope: none in A, but 2 in B"),
        (make_header(seed=3), "--seed: 0 in A, but 3 in B"),
        (make_header((4,)), "--proj-dim: [8] in A, but [4] in B"),
        (make_header(kind="rademacher"), "--projector: sketch in A, but rademacher in B"),
        (make_header(features="hidden-last"), "--features: gradient in A, but hidden-last in B"),
        (make_header(projection=replace(PROJECTION, version=2)), "version: 1 in A, but 2 in B"),
        (make_header(projection=replace(PROJECTION, layouts=("x",))), "dimension 8: layout8 in A, but x in B"),
        (make_header(parameters=(("a.weight", (3, 4)),)), "a.weight [4, 3]) in A, but 1 tensor (with a.weight [3, 4])"),
    ],
)
def test_a_difference_is_shown_with_both_values_and_a_remedy(target, line):
    message = refusal(make_header(), target)
    assert line in message and "--like A" in message and len(message.splitlines()) == 3


def test_what_leaves_inner_products_alone_may_differ():
    other = make_header((4, 8), number_format="float16", data={}, fixed={}, checkpoint={"name": "moved"})
    assert refusal(make_header(), other) is None
    assert refusal(make_header(kind="none"), make_header(kind="none", seed=5)) is None


def test_only_legal_pairs_of_transforms_are_compared():
    legal = {("none", "none"), ("adam", "none"), ("less", "none"), ("sign", "none"), ("rms", "rms")}
    for pair in product(("none", "adam", "less", "sign", "rms"), repeat=2):
        states = [{"optimizer": None if name in ("none", "sign") else "o1"} for name in pair]
        message = refusal(*(make_header(transform=n, checkpoint=s) for n, s in zip(pair, states, strict=True)))
        assert message is None if pair in legal else f"--transform: {pair[0]} in A" in message
    first, second = (make_header(transform="rms", checkpoint={"optimizer": name}) for name in ("o1", "o2"))
    assert "optimizer state: o1 in A, but o2 in B" in refusal(first, second)
