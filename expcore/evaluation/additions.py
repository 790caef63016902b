"""Tells an edit that only adds definitions to a module from one that may change what the module does."""

import ast


def only_adds(old: bytes, new: bytes) -> bool:
    """Return whether `new` is `old` with imports, functions, classes or constants under unused names."""
    try:
        before, after = ast.parse(old), ast.parse(new)
    except SyntaxError:
        return False
    used = {node.id for node in ast.walk(before) if isinstance(node, ast.Name)}
    used.update(name for statement in before.body for name in _defined(statement))
    left = list(map(ast.dump, before.body))
    for statement in after.body:
        if left and ast.dump(statement) == left[0]:
            del left[0]
        elif not (names := _defined(statement)) or used & names:
            return False
    return not left


def _defined(statement: ast.stmt) -> set[str]:
    """Return the names that a plain definition binds. Any other statement gives none."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return set() if any(isinstance(node, ast.Call) for node in ast.walk(value)) else {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases) if aliases[0].name != "*":
            return {alias.asname or alias.name for alias in aliases}
    return set()
