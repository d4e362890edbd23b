"""Imports point one way, those inside functions and for types too."""

import ast
from graphlib import TopologicalSorter

from tests.launch import ROOT

PACKAGES = ["config", "utils", "data", "store", "models", "gradients", "training", "collection", "attribution"]
PACKAGES += ["evaluation", "ui", "workflows", "api"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "gradattr").rglob("*.py")
}


def imported_by(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (item.name for item in node.names if item.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            yield from (
                name if (name := f"{node.module}.{item.name}") in MODULES else node.module for item in node.names
            )


def test_no_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: set(imported_by(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_a_package_imports_only_those_before_it():
    assert {path.relative_to(ROOT).parts[1] for path in ROOT.glob("gradattr/*/**/*.py")} == set(PACKAGES)
    place = {module: PACKAGES.index(name) for module in MODULES for name in module.split(".")[1:2] if name in PACKAGES}
    backwards = [(name, other) for name in place for other in imported_by(name) if place.get(other, 0) > place[name]]
    assert not backwards


def test_a_class_name_means_one_thing():
    names = [node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1}
