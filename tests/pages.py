"""Runs the examples of a Markdown page in an empty folder."""

import contextlib
import gc
import re
import shlex
import socket
import subprocess
import sys
import warnings

from harness import ROOT

from tritonbatch._openai.app import make_app, serving
from tritonbatch.testing import assert_batched_equals_alone

HOST_PAGE, OPENAI_PAGE = ROOT / "docs" / "hosts.md", ROOT / "docs" / "openai.md"
# test_the_demo and the wheel's test run these. The third is what runs this test.
MAKE_TARGETS = (["demo"], ["wheel"], ["test"])
QUICK = {"bench": ["--seconds=0.2", "--concurrency=2"], "tune": ["--time-limit=14"]}


def code_blocks(page):
    """`(language, path, code)` for each example. A first line such as "# a/b.py" gives a path."""
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        named = re.match(r"# (\S+\.\w+)\n", code)
        yield language, named and named[1], code


def write_files(page, folder):
    for _, path, code in code_blocks(page):
        if path:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(code)


def runnable(pages):
    """tests/hosts/other_servers and tests/openai run the examples of their own pages."""
    others = (HOST_PAGE, OPENAI_PAGE)
    return [page for page in pages if page not in others and any(code_blocks(page))]


def run_script(script, page):
    """An example may leave a client open, whose warning must not come up in a later test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        exec(compile(script, page.name, "exec"), {"__name__": "__main__"})
        gc.collect()


def run_examples(page, folder, command, triton):
    write_files(page, folder)
    blocks = list(code_blocks(page))
    lines = [line for kind, _, code in blocks if kind == "sh" for line in code.splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[0] == "make":
            assert words[1:] in MAKE_TARGETS, f"no test runs {words}"
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "tritonbatch" and words[1] != "serve":
            status, text = command(*words[1:], *QUICK.get(words[1], ()))
            assert status == 0, text
    models = sorted(folder.glob("models/*"))
    for model in models:
        if (model / "samples.jsonl").exists():
            continue  # `new --from` wrote it, and test_from.py compares each such kind.
        with warnings.catch_warnings():
            # An example may be too small for made-up samples to show much.
            warnings.filterwarnings("ignore", "no sample was padded|.*gets the same answer")
            assert_batched_equals_alone(model)
    script = "\n".join(code for kind, path, code in blocks if kind == "python" and not path)
    for words in (shlex.split(line) for line in lines if line.startswith("curl ")):
        script += f"\nimport subprocess; subprocess.run({words}, check=True)"
    with contextlib.ExitStack() as stack:
        for model in models:
            if f'"{model.name}"' in script or f"/v2/models/{model.name}/" in script:
                stack.enter_context(triton.copy_of(model))
        for port, protocol in ((8000, "http"), (8001, "grpc")):
            script = script.replace(f"127.0.0.1:{port}", triton.address(protocol))
        if "--openai-port 8080" in "".join(lines):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            stack.enter_context(
                serving(make_app(triton.server.url("grpc"), (), 1 << 20), listener, 1)
            )
            script = script.replace(":8080", f":{listener.getsockname()[1]}")
        # A process of its own would spend seconds on importing torch again.
        run_script(script, page)
    if list(folder.glob("test_*.py")):
        subprocess.run([sys.executable, "-m", "pytest", "-q", folder], check=True)
