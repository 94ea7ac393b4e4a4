import contextlib
import io
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import openai
import pytest
from harness import port_flags

from tritonbatch._cli.main import _COMMANDS

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "whisper": "openai/whisper-tiny",
}


@contextlib.contextmanager
def running(*words):
    """Yields the URLs that the command prints when it is ready."""
    command = [sys.executable, "-m", "tritonbatch", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.findall(r"\w+://[\d.:]+(?:/\w+)?", process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A `new` for each model and one `serve`, with no code."""
    folder = tmp_path_factory.mktemp("service")
    plain = dict.fromkeys(("task", "dtype", "revision", "copy_weights"))
    for name, model in MODELS.items():
        with contextlib.redirect_stdout(io.StringIO()):
            _COMMANDS["new"].run(SimpleNamespace(directory=folder / name, model=model, **plain))
    flags = [*port_flags(), "--openai-port=0", "--exit-timeout-secs=3"]
    with (
        running("serve", folder, *flags) as (_, grpc, metrics, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        urls = {"url": url, "grpc": grpc, "metrics": metrics}
        yield SimpleNamespace(client=client, models=MODELS, run=running, **urls)
