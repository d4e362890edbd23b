import os
import shutil

import pytest

from tests.ui.browser import Chromium
from tests.ui.cases import make_corpus
from tests.ui.firefox import Firefox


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
    browser = Chromium(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.seen("Runtime.exceptionThrown", "Log.entryAdded")


@pytest.fixture(scope="session")
def firefox(tmp_path_factory):
    if not (program := shutil.which("firefox-esr")):
        pytest.skip("needs firefox-esr on PATH")
    browser = Firefox(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(params=["browser", "firefox"], ids=["chromium", "firefox"])
def each_browser(request):
    return request.getfixturevalue(request.param)
