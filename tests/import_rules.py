"""A contract for import-linter, which counts a module that is named in a string as imported."""

import ast
from importlib.util import find_spec
from pathlib import Path

from importlinter.contracts.layers import LayersContract


class LayersWithNamedModules(LayersContract):
    """Checks layers, including what `import_module`, `python -m` or a fork server imports by name."""

    def check(self, graph, verbose):
        top, modules = Path(find_spec("expcore").origin).parent, set(graph.modules)
        for path in top.rglob("*.py"):
            importer = ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
            for node in ast.walk(ast.parse(path.read_bytes())):
                name = node.value if isinstance(node, ast.Constant) else None
                if isinstance(name, str) and name.startswith("expcore.") and name in modules - {importer}:
                    graph.add_import(
                        importer=importer, imported=name, line_number=node.lineno, line_contents=name
                    )
        return super().check(graph, verbose)
