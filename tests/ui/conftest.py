import os
import shutil

import pytest

from tests.ui.browser import Browser
from tests.ui.cases import make_corpus


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def corpus(tmp_path):
    return make_corpus(tmp_path)


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.seen("Runtime.exceptionThrown", "Log.entryAdded")
