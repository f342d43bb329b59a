"""The cache key covers all source that compiled code depends on.

Numba freezes global values and field order into machine code. If compiled code used a definition
outside `COMPILED_PACKAGES`, an edit to that definition would leave stale code in the cache.
"""

import ast

from mixtura._jit.cache import COMPILED_PACKAGES, PACKAGE_DIRECTORY

COMPILING_DECORATORS = {"jit", "jit_internal", "define_intrinsic"}
# Aliases that appear only in annotations, which Numba ignores.
TYPE_ALIASES = {
    f"mixtura._utils.dtypes.{name}" for name in ("FloatArray", "IntArray", "RecordArray")
}


def parse_modules():
    """Return {dotted module name: syntax tree} for the whole package."""
    modules = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        modules[".".join(parts)] = ast.parse(path.read_text("utf-8"))
    return modules


MODULES = parse_modules()


def is_in_compiled_package(dotted_name):
    return dotted_name.split(".")[1] in COMPILED_PACKAGES


def get_imports(tree):
    """Return (local name, dotted name) for each import in `tree`."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imports.append((alias.asname or alias.name.split(".")[0], prefix + alias.name))
    return imports


def get_names(node):
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def find_external_dependencies(tree):
    """Return the names from outside `COMPILED_PACKAGES` that compiled functions in `tree` use.

    The search follows module-level constants and the fields of record types.
    """
    pending_names = set()
    definitions = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            if any(get_names(item) & COMPILING_DECORATORS for item in node.decorator_list):
                pending_names |= get_names(node)
        elif isinstance(node, ast.ClassDef):
            fields = [item for item in node.body if isinstance(item, ast.AnnAssign)]
            definitions[node.name] = set().union(*map(get_names, fields))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                definitions |= dict.fromkeys(get_names(target), get_names(node))
    used_names = set()
    while pending_names:
        name = pending_names.pop()
        used_names.add(name)
        pending_names |= definitions.get(name, set()) - used_names
    return {
        dotted_name
        for name, dotted_name in get_imports(tree)
        if name in used_names
        and dotted_name.startswith("mixtura.")
        and not is_in_compiled_package(dotted_name)
        and dotted_name not in TYPE_ALIASES
    }


def find_importers(*prefixes):
    """Return the modules that import a dotted name that starts with one of `prefixes`."""
    return {
        module
        for module, tree in MODULES.items()
        if any(dotted_name.startswith(prefixes) for _, dotted_name in get_imports(tree))
    }


def test_only_compiled_packages_define_compiled_functions():
    importers = find_importers("numba", "llvmlite", "mixtura._jit.decorators")
    assert "mixtura.model.linalg" in importers
    assert {module for module in importers if not is_in_compiled_package(module)} == set()


def test_compiled_functions_use_no_definition_outside_compiled_packages():
    actual = {
        (module, dependency)
        for module, tree in MODULES.items()
        for dependency in find_external_dependencies(tree)
    }
    assert actual == set()


def test_dependency_search_finds_direct_and_indirect_uses():
    source = """
from mixtura._utils.limits import DIRECT, INDIRECT, UNUSED
from mixtura.data.records import Record
DERIVED = 2 * INDIRECT
@jit
def add_limits(record: Record):
    return DIRECT + DERIVED
"""
    assert find_external_dependencies(ast.parse(source)) == {
        "mixtura._utils.limits.DIRECT",
        "mixtura._utils.limits.INDIRECT",
        "mixtura.data.records.Record",
    }


def test_only_one_module_imports_numba_internals():
    assert find_importers("numba.core", "numba.misc") == {"mixtura._jit.numba_internals"}
