"""A model of NumPy arrays, in an environment that has no torch, and is not ASCII."""

import io
import os
import site
import subprocess
import venv
from pathlib import Path

import numpy as np
from harness import model_files, same, serving, write_model
from PIL import Image

import tritonbatch
from tritonbatch.client import Client

BODY = """
import elsewhere
options = tb.Options(arrays="numpy")
inputs = {"x": tb.Input(mask="m"), "image": tb.Input(decode=tb.decode.image((4, 4)))}
outputs = {"y": tb.Output(like="x")}
def load(self):
    with open(self.directory / "label.txt") as file:
        self.label = file.read()
def predict(self, batch):
    print("caf\\u00e9 \\u732b")
    assert self.device == "cpu" and {type(each) for each in batch.values()} == {np.ndarray}
    shade = batch["image"].mean((1, 2, 3))[:, None]
    return {"y": batch["x"] * self.elsewhere.FACTOR + shade, "label": [self.label] * len(shade)}
"""


def test_check_and_serve_need_no_torch_and_agree_on_text_and_imports(tmp_path, monkeypatch):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    sources = [Path(tritonbatch.__file__).parents[1], Path(np.__file__).parents[1]]
    lent = [Path(site.getsitepackages()[0]), sources[1]]
    for name, each in {e.name: e for folder in lent[::-1] for e in folder.iterdir()}.items():
        if not name.startswith(("torch", "functorch")) and each.suffix != ".pth":
            (packages / name).symlink_to(each)
    (packages / "tritonbatch.pth").write_text(str(sources[0]))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "elsewhere.py").write_text("FACTOR = 3")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"), prepend=os.pathsep)
    files = model_files(
        "x BF16 [-1]; image UINT8 [-1]", "y BF16 [-1]; label BYTES [1]", BODY, batching=""
    )
    folder = write_model(tmp_path / "models" / "m", *files)
    (folder / "1" / "label.txt").write_text("café 猫", encoding="utf-8")

    python = home / "bin" / "python"
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    ran = subprocess.run(
        [python, "-m", "tritonbatch", "check", folder], capture_output=True, text=True
    )
    assert "errors: 0, warnings: 0" in ran.stdout, ran.stdout + ran.stderr
    file = io.BytesIO()
    Image.new("RGB", (40, 30), (10,) * 3).save(file, "JPEG")
    command = [python, "-m", "tritonbatch", "serve", "models"]
    with serving(command, tmp_path) as (_, url), Client(url, "m") as client:
        answer = client.infer({"x": [1, 2], "image": file.getvalue()})
    same(answer["y"].astype(np.float32), [[13, 16]])
    assert answer["label"].item().decode() == "café 猫"
