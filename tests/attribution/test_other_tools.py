"""Files laid out as LESS's collect_grads and TRAK's MmapSaver leave them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gradattr
from gradattr import GradattrError
from tests.attribution.support import reference
from tests.store.making import vectors_for


def save_less(folder, rows, dtype=torch.float16):
    folder = Path(folder, f"dim{rows.shape[1]}")
    folder.mkdir(parents=True)
    tensor = torch.from_numpy(rows).to(dtype)
    torch.save(tensor, folder / f"grads-{len(rows)}.pt")
    torch.save(tensor, folder / "all_unormalized.pt")
    torch.save(torch.nn.functional.normalize(tensor, dim=1), folder / "all_orig.pt")
    return tensor.double().numpy()


def save_mmap(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)[:] = array


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_less_features_by_folder_or_file(dtype):
    rows = save_less("run", vectors_for(5), dtype)
    for name in ("run", "run/dim8", "run/dim8/all_unormalized.pt"):
        assert np.array_equal(gradattr.open_store(name), rows)
    assert "5 x 8" in gradattr.info("run", verify=True)
    Path("run/dim8/all_unormalized.pt").unlink()
    assert np.allclose(gradattr.score("run", rows), reference(rows, rows), atol=0.01)
    Path("run/dim8/all_orig.pt").unlink()
    with pytest.raises(GradattrError, match="LESS"):
        gradattr.open_store("run")


def test_less_matching_over_numbered_checkpoints():
    steps = (95, 105)  # in the other order as text
    train = [save_less(f"dolly-ckpt{step}-adam", vectors_for(7, seed=step)) for step in steps]
    targets = [save_less(f"bbh-ckpt{step}-sgd", vectors_for(4, seed=step + 1)) for step in steps]
    paths = ("dolly-ckpt{}-adam/dim8", "bbh-ckpt{}-sgd/dim8/")
    options = {"aggregate": "group-max", "group_by": "task", "target_data": [{"task": task} for task in "aabb"]}
    result = gradattr.score(*paths, checkpoint_weights=(3e-5, 1e-5), **options)
    cosines = 0.75 * reference(train[0], targets[0]) + 0.25 * reference(train[1], targets[1])
    assert np.allclose(result, cosines.reshape(7, 2, 2).mean(-1).max(-1), atol=1e-6)
    Path("bbh-ckpt95-sgd").rename("bbh-ckpt96-sgd")
    with pytest.raises(GradattrError, match=r"\[95, 105\].*\[96, 105\]"):
        gradattr.score(*paths)
    with pytest.raises(GradattrError):
        gradattr.score("flan-ckpt{}-adam", paths[1])


def test_less_scores_can_be_selected_from():
    torch.save(torch.tensor([0.1, 0.3, 0.2]), "dolly_influence_score.pt")
    rows = [{"id": at} for at in range(3)]
    assert gradattr.select("dolly_influence_score.pt", rows, count=2).rows.tolist() == [1, 2]


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    "content, message",
    [(Touches(), "x.pt.*torch.save"), ({"a": torch.ones(2)}, "x.pt.*dense"), (torch.ones(2, 2, 2), "x.pt.*2, 2, 2")],
)
def test_other_torch_files_are_refused(content, message):
    torch.save(content, "x.pt")
    with pytest.raises(GradattrError, match=message):
        gradattr.open_store("x.pt")
    assert not Path("ran").exists()
    Path("x.pt").write_bytes(Path("x.pt").read_bytes()[:-40])
    with pytest.raises(GradattrError):
        gradattr.open_store("x.pt")


def test_trak_files_are_read_once_trak_has_finished_them():
    features, targets = vectors_for(5).astype(np.float16), vectors_for(2, seed=1).astype(np.float16)
    for name, array in (("grads", features), ("features", features), ("test_grads", targets)):
        save_mmap(f"trak/0/{name}.mmap", array)
    save_mmap("trak/0/_is_featurized.mmap", np.int32([[1], [1], [1], [0], [0]]))
    Path("trak/id_0.json").write_text(json.dumps({0: {"is_featurized": 0, "is_finalized": 0}}))
    with pytest.raises(GradattrError, match="2 rows"):
        gradattr.open_store("trak/0/grads.mmap")
    save_mmap("trak/0/_is_featurized.mmap", np.ones((5, 1), np.int32))
    with pytest.raises(GradattrError, match="finalize_features"):
        gradattr.open_store("trak/0/features.mmap")
    with pytest.raises(GradattrError, match="trak/0/grads.mmap"):
        gradattr.open_store("trak")
    Path("trak/id_0.json").write_text(json.dumps({0: {"is_featurized": 1, "is_finalized": 1}}))
    result = gradattr.score("trak/{}/features.mmap", "trak/{}/test_grads.mmap", metric="dot")
    assert np.allclose(result, reference(features, targets, "dot"), atol=1e-5)
