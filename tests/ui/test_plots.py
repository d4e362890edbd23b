import warnings

import numpy as np
import pytest
from matplotlib import font_manager
from scipy.stats import spearmanr

import gradattr
from gradattr import GradattrError
from tests.attribution.support import reference
from tests.printed import numbers_in
from tests.ui.cases import DIM, EMPTY_ROW, SOURCES, store_of_rows

KINDS = ("distribution", "groups", "map", "length")


@pytest.fixture
def scores(corpus):
    return gradattr.score(corpus.train, corpus.targets)


def labels(texts):
    return [text.get_text() for text in texts]


def test_the_distribution_counts_ranked_rows_and_marks_the_noise(corpus, scores):
    figure, values = gradattr.plot(scores, target=1), corpus.expected[:EMPTY_ROW, 1]
    *bars, band = figure.axes[0].patches
    counts, edges = np.histogram(values, len(bars))
    assert [bar.get_height() for bar in bars] == counts.tolist()
    assert [bar.get_x() for bar in bars] == pytest.approx(edges[:-1], abs=1e-6)
    error = np.median(1 - values**2) / np.sqrt(DIM)
    assert (band.get_x(), band.get_width()) == pytest.approx((-2 * error, 4 * error))
    reach = np.quantile(np.abs(np.random.default_rng(0).normal(size=(20_000, len(values)))).max(axis=1), 0.95) * error
    assert [line.get_xdata()[0] for line in figure.axes[0].lines] == pytest.approx([-reach, reach], rel=0.01)
    assert numbers_in(figure.get_supxlabel())[:2] == [59, 1]  # rows drawn, and rows left out


def test_no_band_is_drawn_where_the_noise_is_unknown(corpus):
    figure = gradattr.plot(gradattr.score(corpus.train, metric="self-influence"))
    assert "noise" in figure.get_supxlabel() and "±" not in figure.get_supxlabel()
    assert all(bar.get_x() > 0 for bar in figure.axes[0].patches)


def test_groups_show_means_and_percentiles_in_order(corpus, scores):
    [axes] = gradattr.plot(scores, "groups", target=1).axes
    parts = {name: corpus.expected[at:EMPTY_ROW:3, 1] for at, name in enumerate(SOURCES)}
    order = sorted(parts, key=lambda name: parts[name].mean())
    assert labels(axes.get_yticklabels()) == [f"{name} ({len(parts[name])})" for name in order]
    np.testing.assert_allclose(axes.lines[0].get_xdata(), [parts[name].mean() for name in order], atol=1e-6)
    bars = np.array(axes.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(bars, [np.percentile(parts[name], [10, 90]) for name in order], atol=1e-6)


@pytest.mark.parametrize("kept", [False, True])
def test_the_map_holds_the_mean_of_all_pairs(corpus, kept, monkeypatch):
    if not kept:
        monkeypatch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
    scores, by_name = gradattr.score(corpus.train, corpus.targets), (2, 1, 0)
    axes = gradattr.plot(scores, "map").axes[0]
    expected = [[corpus.expected[down:EMPTY_ROW:3, across:4:3].mean() for across in by_name] for down in by_name]
    np.testing.assert_allclose(axes.images[0].get_array(), expected, atol=1e-6)
    assert labels(axes.texts) == [f"{mean:.3f}" for mean in np.ravel(expected)]
    assert labels(axes.get_yticklabels()) == ["chat (19)", "code (20)", "maths (20)"]
    assert labels(axes.get_xticklabels()) == ["chat (1)", "code (1)", "maths (2)"]
    by_level = gradattr.plot(scores, "map", target_by="level").axes[0].images[0].get_array()
    assert by_level[2, 1] == pytest.approx(corpus.expected[:EMPTY_ROW:3, 2:4].mean(), abs=1e-6)


def test_the_length_plot_has_a_point_for_each_row(corpus, scores):
    points = gradattr.plot(scores, "length", target=2).axes[0].lines[0].get_xydata()
    np.testing.assert_allclose(points.T, [np.arange(1, 60), corpus.expected[:EMPTY_ROW, 2]], atol=1e-6)


def test_many_rows_and_groups_are_summarized_with_none_lost(tmp_path):
    random, count = np.random.default_rng(0), 3000
    lengths, vectors, target = random.geometric(0.02, count), random.normal(size=(count, 8)), np.ones((1, 8))
    vectors += np.log(lengths)[:, None] / 5
    parts = np.sqrt(np.arange(count)).astype(int)  # each is larger than the one before, but for the last
    rows = [{"prompt": "p", "completion": "c", "source": f"part {part}"} for part in parts]
    train = store_of_rows(tmp_path / "train", rows, vectors, labelled=lengths)
    scores = gradattr.score(train, store_of_rows(tmp_path / "target", rows[:1], target))
    expected = reference(vectors, target)[:, 0]

    figure = gradattr.plot(scores, "length")
    assert figure.axes[0].collections[0].get_array().sum() == count
    assert f"{spearmanr(lengths, expected).statistic:+.2f}" in figure.get_supxlabel()
    [medians], shortest = figure.axes[0].lines, lengths <= np.quantile(lengths, 1 / 12)
    assert medians.get_xydata()[0] == pytest.approx([np.median(lengths[shortest]), np.median(expected[shortest])])

    [axes] = gradattr.plot(scores, "groups").axes
    means = dict(zip(labels(axes.get_yticklabels()), axes.lines[0].get_xdata(), strict=True))
    others = ~np.isin(parts, np.argsort(-np.bincount(parts), kind="stable")[:14])
    assert len(means) == 15 and means[f"41 others ({others.sum():,})"] == pytest.approx(expected[others].mean())


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_text_and_a_single_row_can_be_drawn(tmp_path, kind):
    rows = [{"prompt": r"$\notmaths{$ Привет", "completion": "c", "source": "$^^$ \x1b"}]
    store = store_of_rows(tmp_path / "one", rows, np.ones((1, 4)))
    figure = gradattr.plot(gradattr.score(store, store), kind, **{"by": "source"} if kind in KINDS[1:3] else {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_other_scripts_are_drawn_with_installed_fonts(scores):
    if not any("CJK" in font.name for font in font_manager.fontManager.ttflist):
        pytest.skip("needs a CJK font")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        assert gradattr.plot(scores, "groups", target=3, by="prompt")._repr_png_()


def test_the_data_is_read_once_for_each_column(corpus, scores):
    first = gradattr.plot(scores, "groups", by="source")
    (corpus.folder / "train.jsonl").unlink()
    again = gradattr.plot(scores, "groups", by="source")
    assert labels(first.axes[0].get_yticklabels()) == labels(again.axes[0].get_yticklabels())
    with pytest.raises(GradattrError, match="train.jsonl"):
        gradattr.plot(scores, "groups", by="note")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("lenght", {}, "lenght.*length"),
        ("map", {"target": 1}, "target="),
        ("distribution", {"target": 9}, "9"),
        ("distribution", {"target": 4}, "4.*target="),
        ("groups", {"by": "sorce"}, "sorce.*source"),
        ("groups", {"by": 3}, "by="),
    ],
)
def test_wrong_requests_are_refused(scores, kind, options, message):
    with pytest.raises(GradattrError, match=message):
        gradattr.plot(scores, kind, **options)


def test_plots_say_what_the_scores_lack():
    bare = gradattr.score(np.eye(3), np.eye(3), aggregate="mean")
    for kind, message in (("map", "aggregate"), ("length", "lengths"), ("groups", "by=")):
        with pytest.raises(GradattrError, match=message):
            gradattr.plot(bare, kind)


@pytest.mark.parametrize("kind", ["groups", "map", "length"])
def test_saved_scores_are_plotted_like_fresh_ones(corpus, kind):
    fresh = gradattr.score(corpus.train, corpus.targets, out=(saved := corpus.folder / "scores.npy"))
    ours, theirs = (gradattr.plot(scores, kind).axes[0] for scores in (saved, fresh))
    assert (ours.get_xlim(), ours.get_ylim()) == (theirs.get_xlim(), theirs.get_ylim())
    assert [text.get_text() for text in ours.texts] == [text.get_text() for text in theirs.texts]
