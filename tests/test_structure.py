"""The shape of the package: which part may import which, and who may import torch."""

import ast
import doctest
import graphlib
import subprocess
import sys

from harness import ROOT

from tritonbatch._tensors import standalone

PACKAGE = ROOT / "tritonbatch"
CORE = {"_errors", "_kernel", "_spec"}
MAY_IMPORT = {
    "_errors": set(),
    "_spec": {"_errors", "_kernel"},
    "_strategy": {"_errors"},
    "_log": set(),
    "_schedule": CORE,
    "_tensors": {*CORE, "_device_kernel", "_log"},
    "_engine": {*CORE, "_log", "_schedule", "_tensors"},
    "_state": {*CORE, "_schedule", "_tensors", "_engine"},
    "_networks": {"_errors", "_layers", "_log", "_schedule"},
    "_generation": {*CORE, "_layers", "_log", "_schedule", "_tensors", "_engine", "_networks"},
    "decode": {*CORE, "_tensors"},
    "_pipelines": {"_errors"},
    "hosts": {
        *CORE,
        *("_log", "_strategy", "_schedule", "_tensors", "_engine", "_state"),
        *("_networks", "_generation", "_pipelines", "decode"),
    },
    "client": CORE,
    "testing": {
        *CORE,
        *("_strategy", "_schedule", "_tensors", "_engine", "_networks", "hosts", "client"),
    },
    "_openai": {"_spec", "client"},
    "_cli": {
        *CORE,
        *("_strategy", "_schedule", "_networks", "_pipelines", "client", "testing", "_openai"),
    },
    "__main__": {"_cli"},
    "__init__": {*CORE, "_log", "_networks", "_tensors", "decode", "hosts"},
}
MAY_IMPORT_TORCH = {"_tensors.pytorch", "_tensors.cuda", "_tensors.choices"}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The package's own modules by their dotted names, and other packages with a leading @."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (f"@{each.name}" for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield f"@{node.module}"
        elif isinstance(node, ast.ImportFrom):
            base = [*module.split(".")[: -node.level], *(node.module or "").split(".")]
            base = list(filter(None, base))
            for each in node.names:
                candidates = ([*base, each.name], [*base, "__init__"]) if base else ()
                named = (".".join(parts) for parts in candidates)
                yield next((n for n in named if n in MODULES), ".".join(base or [each.name]))


def test_imports_point_one_way():
    assert {module.partition(".")[0] for module in MODULES} == MAY_IMPORT.keys()
    for module in MODULES:
        part = module.partition(".")[0]
        used = {each.partition(".")[0] for each in imports(module) if each[0] != "@"}
        assert used - {part} <= MAY_IMPORT[part], module


def test_no_import_leads_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES})
    assert set(order.static_order()) >= MODULES.keys()


def test_torch_is_imported_in_its_own_modules_and_only_on_need():
    users = {m for m in MODULES if any(each.partition(".")[0] == "@torch" for each in imports(m))}
    assert {
        each for each in users if not each.startswith(("_networks.", "_generation.", "_pipelines."))
    } == MAY_IMPORT_TORCH
    code = "import sys, tritonbatch as tb, tritonbatch.testing; tb.Model, tb.Batcher, tb.decode\n"
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)


def test_the_examples_in_docstrings():
    results = doctest.testmod(standalone)
    assert (results.failed, results.attempted > 0) == (0, True)
