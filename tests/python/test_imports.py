"""The package's modules import each other in one direction only."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import ucc_safe

PACKAGE = Path(ucc_safe.__file__).parent


def imported_names(path, package):
    """Yields the dotted name of everything that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def test_there_is_no_import_cycle():
    imports = {}
    for path in PACKAGE.rglob("*.py"):
        package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        module = f"{package}.{path.stem}".removesuffix(".__init__")
        imports[module] = list(imported_names(path, package))
    # A name that is no module is a function, class or constant of one.
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    assert "ucc_safe._backend" in graph["ucc_safe._registration"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the cycle.
