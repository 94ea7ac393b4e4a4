"""What the Dockerfile installs, without Docker. `make test-image` makes the environment."""

import re
import shlex
import subprocess

from harness import ROOT, serving
from pages import write_files

from tritonbatch.client import Client

PROGRAMS = ROOT / "build" / "image" / "bin"


def test_the_dockerfile_s_packages_serve_the_readme_s_models(tmp_path):
    def run(program, *words):
        subprocess.run([PROGRAMS / program, *words], cwd=tmp_path, check=True)

    dockerfile = (ROOT / "configs/deploy/Dockerfile").read_text()
    dockerfile = dockerfile.replace("$(ls /wheels/*.whl)", str(ROOT))
    dockerfile = dockerfile.replace("/wheels/req", f"{ROOT}/configs/deploy/req")
    run("pip", *shlex.split(re.search(r"(?m)^RUN pip (install .*)", dockerfile)[1]))
    run("pip", "check")
    # The embedded server stands in for the image's, and both come with NumPy 1.
    run("pip", "install", "nvidia-pytriton==0.7.0")
    write_files(ROOT / "README.md", tmp_path)
    run("tritonbatch", "new", "models/embed", "--from", "sentence-transformers/all-MiniLM-L6-v2")
    with serving([PROGRAMS / "tritonbatch", "serve", "models"], tmp_path) as (_, url):
        with Client(url, "hidden") as client:
            assert client.infer({"input_ids": [101, 7592, 102]})["hidden"].shape == (1, 3, 384)
        with Client(url, "embed") as client:
            assert client.infer({"text": "Hello"})["embedding"].shape == (1, 384)
