"""Taking the lock of a work folder that other parts keep removing."""

import pytest

from gradattr.store import locks


def test_the_folder_may_be_removed_by_several_parts_in_turn(tmp_path, monkeypatch):
    failures, try_lock = [FileNotFoundError(), FileExistsError(), FileNotFoundError()], locks.try_lock

    def removed_meanwhile(path, **options):
        if failures:
            raise failures.pop()
        return try_lock(path, **options)

    monkeypatch.setattr(locks, "try_lock", removed_meanwhile)
    with locks.folder_lock(tmp_path / "work"):
        (gate,) = (tmp_path / "work").glob("*/*")
        assert not failures and try_lock(gate) is None


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError), locks.folder_lock(tmp_path / "file"):
        pass
