"""The benchmarks take too long to run here, but they must keep up with the code that they import."""

import importlib

import pytest

from benchmarks.__main__ import find_benchmarks

IMPORTABLE = {name: path for name, path in find_benchmarks().items() if name != "gpu"}  # which changes os.environ


@pytest.mark.parametrize("name", IMPORTABLE)
def test_a_benchmark_imports_and_says_what_it_measures(name):
    path = IMPORTABLE[name]
    assert importlib.import_module(f"benchmarks.{path.parent.name}.{path.stem}").__doc__
