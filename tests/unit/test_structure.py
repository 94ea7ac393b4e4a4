import ast
import doctest

from harness import ROOT

from tritonbatch._tensors import standalone

CORE = {"_errors", "_kernel", "_spec"}
MAY_IMPORT = {
    "_spec": {"_errors"},
    "_plan": CORE,
    "_tensors": {*CORE, "_device_kernel"},
    "_run": {*CORE, "_plan", "_tensors"},
    "decode": CORE,
    "hosts": {*CORE, "_tensors", "_run"},
    "client": CORE,
}


def test_imports_point_one_way():
    for part, allowed in MAY_IMPORT.items():
        for path in (ROOT / "tritonbatch" / part).rglob("*.py"):
            depth = len(path.relative_to(ROOT / "tritonbatch").parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    names = [node.module] if node.module else [each.name for each in node.names]
                    assert {name.partition(".")[0] for name in names} <= allowed, path


def test_the_examples_in_docstrings():
    results = doctest.testmod(standalone)
    assert (results.failed, results.attempted > 0) == (0, True)
