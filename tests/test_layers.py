"""Imports point down the layers of docs/architecture.md or sideways, and never in a circle."""

import ast
import graphlib
from pathlib import Path

import steadyrun

SOURCE = Path(steadyrun.__file__).parent
LAYERS = [
    "_lazy _numbers _torch_private config console device dist errors paths schedule seeding "
    "sequences shell timing",
    "checkpoint data metrics optim viz",
    "run",
    "__main__ check cli remote report sweep",
]
LAYER = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports():
    """For each package or module directly in steadyrun, the others that it imports."""
    found = {}
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        owner = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        ours = {name.split(".")[1] for name in names if name.startswith("steadyrun.")}
        found.setdefault(owner, set()).update(ours - {owner, "__version__"})
    return found


def test_every_module_has_a_layer():
    assert imports().keys() == LAYER.keys()


def test_no_import_points_up():
    pairs = [(owner, used) for owner, all_used in imports().items() for used in all_used]
    assert [(owner, used) for owner, used in pairs if LAYER[used] > LAYER[owner]] == []


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(imports()).static_order()) == LAYER.keys()
