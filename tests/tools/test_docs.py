"""Runs the examples of each page in an empty folder. tests/hosts runs those of docs/hosts.md."""

import contextlib
import dataclasses
import re
import shlex
import subprocess
import sys

import pytest
from harness import ROOT, code_blocks, write_files

import tritonbatch as tb
from tritonbatch._tools.server import Server
from tritonbatch.testing import assert_batched_equals_alone

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = [page for page in PAGES if page.name != "hosts.md" and any(code_blocks(page))]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_work(page, command, tmp_path):
    write_files(page, tmp_path)
    blocks = list(code_blocks(page))
    lines = [line for kind, _, code in blocks if kind == "sh" for line in code.splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[0] == "tritonbatch" and words[1] != "serve":
            quick = ["--seconds=0.2", "--concurrency=2"] if words[1] == "bench" else []
            status, text = command(*words[1:], *quick)
            assert status == 0, text
    models = sorted(tmp_path.glob("models/*"))
    for model in models:
        assert_batched_equals_alone(model)
    script = "\n".join(code for kind, path, code in blocks if kind == "python" and not path)
    with contextlib.ExitStack() as stack:
        if "127.0.0.1:800" in script:
            server = stack.enter_context(
                Server(tmp_path / "models", flags=["--disable-auto-complete-config"])
            )
            for port, service in ((8000, "http"), (8001, "grpc")):
                script = script.replace(f"127.0.0.1:{port}", f"127.0.0.1:{server.ports[service]}")
        subprocess.run([sys.executable, "-c", script], check=True)
    if list(tmp_path.glob("test_*.py")):
        subprocess.run([sys.executable, "-m", "pytest", "-q", tmp_path], check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_names_every_argument():
    text = (ROOT / "docs" / "reference.md").read_text()
    for kind in (tb.Input, tb.Output, tb.Options):
        assert [
            f.name for f in dataclasses.fields(kind) if f.init and f"`{f.name}" not in text
        ] == []
