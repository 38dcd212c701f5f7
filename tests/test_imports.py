"""The shape of the source: imports run one way, and a class name has one meaning."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("maskllm", "serve", "ray_jobs")  # each may import those before it


def sources(root):
    """The syntax tree of each module, by its dotted name. A package's own module ends in `.__init__`."""
    paths = (path for package in PACKAGES for path in (root / package).rglob("*.py"))
    return {".".join(p.relative_to(root).with_suffix("").parts): ast.parse(p.read_bytes()) for p in paths}


def imported_names(tree):
    """Also those inside functions and under TYPE_CHECKING, where a cycle would hide."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def imports(root):
    modules = sources(root)

    def module_of(name):
        while name and name not in modules and f"{name}.__init__" not in modules:
            name = name.rpartition(".")[0]
        return name if name in modules or not name else f"{name}.__init__"

    return {
        name: {module_of(found) for found in imported_names(tree)} - {"", name}
        for name, tree in modules.items()
    }


def between_folders(graph):
    """The imports among the files and folders that lie side by side in each folder."""
    folders = defaultdict(set)
    for importer, targets in graph.items():
        for target in targets:
            source, goal = importer.split("."), target.split(".")
            depth = next(i for i, (a, b) in enumerate(zip(source, goal, strict=False)) if a != b) + 1
            folders[".".join(source[:depth])].add(".".join(goal[:depth]))
    return folders


def cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


def without_facade(graph):
    """`maskllm/__init__.py` holds the version, and names the public functions only to load them on use."""
    return graph | {"maskllm.__init__": set()}


def test_no_modules_import_each_other():
    assert cycle(without_facade(imports(ROOT))) is None


def test_no_folders_import_each_other():
    assert cycle(between_folders(without_facade(imports(ROOT)))) is None


def test_a_cycle_inside_a_function_is_found(tmp_path):
    (tmp_path / "maskllm").mkdir()
    (tmp_path / "maskllm/a.py").write_text("from maskllm.b import f")
    (tmp_path / "maskllm/b.py").write_text("def f():\n    from maskllm import a")
    assert set(cycle(imports(tmp_path))) == {"maskllm.a", "maskllm.b"}


@pytest.mark.parametrize(
    ("package", "barred"), [("maskllm", {"serve", "ray_jobs", "ray", "fastapi"}), ("serve", {"ray_jobs"})]
)
def test_imports_run_one_way(package, barred):
    trees = {name: tree for name, tree in sources(ROOT).items() if name.startswith(f"{package}.")}
    used = {(name, found.partition(".")[0]) for name, tree in trees.items() for found in imported_names(tree)}
    assert {pair for pair in used if pair[1] in barred} == set()


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for name, tree in sources(ROOT).items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}


def test_no_source_file_imports_mock():
    names = {(name, found) for name, tree in sources(ROOT).items() for found in imported_names(tree)}
    assert {pair for pair in names if pair[1].startswith("unittest")} == set()
