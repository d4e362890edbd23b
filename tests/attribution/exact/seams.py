"""What these tests reach inside gradattr, beside tests/seams.py."""

from gradattr.attribution.exact import scorer, targets


def set_gpu_room(monkeypatch, size):
    """The bytes that a GPU would have for target vectors. A CPU reports none, and a real GPU far too many."""
    monkeypatch.setattr(targets, "gpu_room", lambda device: size)


def watch_target_vectors(monkeypatch):
    """Those of each pass. Scores are the same wherever they are held."""
    made = []

    def watched(*arguments, **more):
        made.append(targets.mean_gradients(*arguments, **more))
        return made[-1]

    monkeypatch.setattr(scorer, "mean_gradients", watched)
    return made
