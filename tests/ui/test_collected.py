"""Every view of scores that a real model gave, through stores and exactly."""

import pytest

import gradattr
from tests.attribution.support import write_rows
from tests.ui.cases import content_of


@pytest.mark.parametrize("way", ["projected", "reranked", "exact"])
def test_every_view_of_a_model_s_scores(llama_folder, tmp_path, way):
    rows = [
        {"topic": topic, "messages": [{"role": "user", "content": f"q{at}"}, {"role": "assistant", "content": reply}]}
        for at, (topic, reply) in enumerate([("odd", "yes"), ("even", "no, not at all")] * 4)
    ]
    data, target = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "target.jsonl", rows[5:7])
    stores = tmp_path / "train.npy", tmp_path / "target.npy"
    if way == "exact":
        scores = gradattr.score(data, target, exact=True, model=llama_folder)
    else:
        gradattr.collect(
            model=llama_folder, data=data, target=target, out=stores[0], target_out=stores[1], proj_dim=512
        )
        scores = gradattr.score(*stores, exact=way == "reranked")

    best = scores.ends(0).proponents.to_pandas().iloc[0]
    assert (best.name, best.messages, best.score) == (5, rows[5]["messages"], pytest.approx(1, abs=1e-3))
    assert ("<bdi>±" in scores._repr_html_()) == (way == "projected")
    assert ("±" in gradattr.plot(scores).get_supxlabel()) == (way == "projected")
    assert gradattr.plot(scores, "groups", by="topic").axes[0].get_yticklabels()[-1].get_text() == "even (4)"
    report = gradattr.report(scores, out=tmp_path / "report.html")
    assert content_of(report)["rows"]["5"]["fields"] == [
        ["user", "q5"],
        ["assistant", "no, not at all"],
    ]
    assert str(tmp_path.parent) not in report.read_text("utf-8") + scores._repr_html_()
