"""The built artefacts: device code, type stubs, and the sdist and wheel away from the checkout."""

import ast
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, serving

from tritonbatch import _kernel
from tritonbatch._cli.tools.strategy import library
from tritonbatch.client import Client


@pytest.fixture(scope="module")
def cuobjdump():
    spec = importlib.util.find_spec("tritonbatch._device_kernel")
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc, so the device code was not built")
    assert spec, "nvcc is here, and the device kernel was not built"
    tools = [str(each) for each in Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")]
    environment = {**os.environ, "PATH": os.pathsep.join([*tools, os.environ["PATH"]])}
    return lambda *flags: subprocess.check_output(
        ["cuobjdump", *flags, spec.origin], env=environment, text=True
    )


def test_the_device_code_has_wide_accesses_and_spills_nothing(cuobjdump):
    usage = re.findall(
        r"pad_blocks\S*\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage")
    )
    assert len(usage) >= 3
    assert set(usage) == {("0", "0")}
    code = cuobjdump("-sass", "-arch", "sm_90")
    assert re.search(r"LDG\.E\.128\.CONSTANT", code)
    assert re.search(r"STG\.E\.128", code)
    assert not re.search(r"\b(LDL|STL)\b", code)
    assert ".ptx" in cuobjdump("-lptx")


def test_the_device_module_imports_without_a_driver_or_libtorch(cuobjdump):
    from tritonbatch import _device_kernel

    for module in (_kernel, _device_kernel):
        assert not re.search(
            "torch|libcuda", subprocess.check_output(["ldd", module.__file__], text=True)
        )


def signatures(owner):
    """The argument names of each function and method, as pybind11 has documented them."""
    for name, value in vars(owner).items():
        if isinstance(value, type):
            yield from ((f"{name}.{member}", names) for member, names in signatures(value))
        elif isinstance(value, property):
            yield name, []
        elif callable(value) and (name == "__init__" or name[0] != "_"):
            listed = value.__doc__.partition(" -> ")[0]
            yield name, [each for each in re.findall(r"[( ](\w+): ", listed) if each != "self"]


def stubbed(owner):
    for node in owner.body:
        if isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{member}", names) for member, names in stubbed(node))
        elif isinstance(node, ast.FunctionDef):
            yield node.name, [each.arg for each in node.args.args if each.arg != "self"]


@pytest.mark.parametrize("name", ["_kernel", "_device_kernel"])
def test_the_stubs_agree_with_the_build(name):
    built = pytest.importorskip(f"tritonbatch.{name}")
    stub = ast.parse((ROOT / "tritonbatch" / f"{name}.pyi").read_text())
    assert dict(stubbed(stub)) == dict(signatures(built))


def test_the_strategy_exports_its_hooks_alone_and_needs_only_old_system_libraries():
    symbols = subprocess.check_output(["nm", "--dynamic", library()], text=True)
    exported = re.findall(r"(?m)^\w+ \w (\S+)", symbols)
    assert [name.startswith("TRITONBACKEND_ModelBatch") for name in exported] == [True] * 5
    assert not re.search(r" [Uw] TRITON", symbols)
    assert set(re.findall(r"@((?:GLIBCXX|CXXABI)\S+)", symbols)) <= {"GLIBCXX_3.4", "CXXABI_1.3"}


def test_a_manylinux_wheel_built_without_nvcc_serves_where_there_is_no_compiler(
    tmp_path, monkeypatch
):
    quick = {"TRITONBATCH_CUDA": "OFF", "SKBUILD_CMAKE_BUILD_TYPE": "None"}  # Not optimised.
    make = ["make", "--assume-old=install", "wheel", f"VENV={sys.prefix}", f"DIST={tmp_path}/dist"]
    subprocess.run(make, cwd=ROOT, env=os.environ | quick, check=True)
    (wheel,) = tmp_path.glob("dist/*")
    assert "manylinux_2_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"tritonbatch/py.typed", "tritonbatch/_kernel.pyi"} < names
    assert "tritonbatch/_lib/batchstrategy.so" in names
    assert not any(re.search(r"_device_kernel.*\.so", name) for name in names)

    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (home / "bin" / "bash").symlink_to(shutil.which("bash"))  # Triton starts a model through it.
    monkeypatch.setenv("PATH", str(home / "bin"))
    assert not any(map(shutil.which, ("cc", "c++", "gcc", "g++", "nvcc", "cmake")))
    python = home / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel]
    subprocess.run(install, check=True)
    # A plain path lends the dependencies, and not the editable install, which needs its .pth file.
    (next(home.glob("lib/*/site-packages")) / "lent.pth").write_text(site.getsitepackages()[0])
    where = subprocess.check_output(
        [python, "-c", "import tritonbatch; print(tritonbatch.__file__)"], cwd=tmp_path, text=True
    )
    assert where.startswith(str(home))
    subprocess.run([python, "-c", "from tritonbatch import collate"], cwd=ROOT, check=True)
    command = home / "bin" / "tritonbatch"
    for words in (["new", "models/fresh"], ["plugin", "models"], ["check", "models/fresh"]):
        subprocess.run([command, *words], cwd=tmp_path, check=True)
    with (
        serving([command, "serve", "models"], tmp_path) as (_, url),
        Client(url, "fresh") as client,
    ):
        assert client.infer({"input_ids": [1, 2, 3]})["tokens"].shape == (1, 3, 8)
