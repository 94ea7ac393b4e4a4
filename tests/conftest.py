"""Fixtures. The heavy imports are inside them, so the kernel and GPU tests need only torch."""

import importlib.util
import itertools
import logging
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

_SLOWEST = ("test_openai.py", "test_templates.py", "test_from.py", "test_docs.py")
_SLOWEST += ("test_served.py", "test_bench.py", "test_tune.py", "test_build.py")


def pytest_addoption(parser):
    parser.addoption("--kernel", help="a folder with another build of the kernel, to test instead")
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption(
        "--triton",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a folder with another nvidia-pytriton wheel, to test instead; may be repeated",
    )


def pytest_configure(config):
    os.environ["TRITONBATCH_CACHE"] = os.devnull  # No test may inherit another's choice.
    if folder := config.getoption("--kernel"):
        import tritonbatch

        for name in ("_kernel", "_layers"):
            (path,) = Path(folder).glob(f"{name}*.so")
            spec = importlib.util.spec_from_file_location(f"tritonbatch.{name}", path)
            assert spec.name not in sys.modules
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(tritonbatch, name, module)


def pytest_generate_tests(metafunc):
    if folders := metafunc.config.getoption("--triton"):
        names = [folder.name for folder in folders]
        metafunc.parametrize("release", folders, ids=names, indirect=True, scope="session")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left to run one alone at the end."""
    items.sort(key=lambda item: item.path.name not in _SLOWEST)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older Triton, a feature may be refused at load, if that names a later release."""
    try:
        return (yield)
    except Exception as error:
        needed = re.search(r"ConfigError: (.* needs? Triton (\d\d\.\d\d) or later)", str(error))
        if needed and os.environ.get("TESTED_RELEASE", needed[2]) < needed[2]:
            pytest.skip(f"refused at load: {needed[1]}")
        raise


@pytest.fixture(scope="session", autouse=True)
def release(request):
    """Makes every server come from one `--triton` folder. Gives its name, or None for the default.

    A fixture that keeps a server for more than one test must ask for this one.
    """
    if not hasattr(request, "param"):
        yield None
        return
    folder = request.param.resolve()
    assert (folder / "pytriton").is_dir(), f"{folder} holds no nvidia-pytriton wheel"
    assert not shutil.which("tritonserver"), "the tritonserver on PATH would be used instead"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("TESTED_RELEASE", folder.name)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield folder.name


@pytest.fixture(scope="session")
def triton(tmp_path_factory, release):
    """A server that supplies no batch strategy, so a model has it only if its folder does."""
    from harness import SERVER_FLAGS, Triton

    from tritonbatch._cli.tools.server import Server

    with Server(tmp_path_factory.mktemp("repository"), flags=SERVER_FLAGS) as server:
        assert not release or f"/{release}/pytriton/" in " ".join(server.process.args)
        yield Triton(server)
        assert server.process.poll() is None, "the server crashed"


@pytest.fixture
def local(tmp_path, caplog):
    """Loads a model on the stand-in. The arguments are those of `model_files`.

    torch costs nothing more in this process, so most tests see both kinds of arrays.
    """
    from harness import calls_in, model_files, write_model

    from tritonbatch.testing import LocalModel

    caplog.set_level(logging.INFO)
    loaded = []
    numbers = itertools.count()

    def load(*parts, name=None, fresh=True, **more):
        directory = tmp_path / (name or f"m{next(numbers)}")
        files = model_files(*parts, **{"arrays": "torch", **more})
        model = LocalModel(write_model(directory, *files))
        model.directory = directory
        model.calls = lambda: calls_in(directory)
        model.log = lambda: caplog.text
        loaded.append(model)
        return model

    yield load
    for model in loaded:
        model.close()


@pytest.fixture(scope="session")
def _recent(release):
    """The models of the last test, which the same test over the other protocol may use again."""
    return {}


def _serving(triton, recent, protocol):
    from harness import Served, model_files

    used, clients = {}, []

    def load(*parts, name=None, fresh=False, **more):
        files = model_files(*parts, **more)
        directory = (
            recent.pop(files) if files in recent and not fresh else triton.load(*files, name)
        )
        used[files] = directory
        model = Served(triton, directory, protocol)
        clients.append(model.client)
        model.calls()
        return model

    yield load
    for client in clients:  # An idle HTTP connection would hold up the server's shutdown.
        client.close()
    for directory in recent.values():
        triton.control.unload_model(directory.name)
    recent.clear()
    recent.update(used)


@pytest.fixture
def served(triton, _recent):
    """Loads a model on the real server."""
    yield from _serving(triton, _recent, "grpc")


@pytest.fixture(params=["stand-in", "grpc", "http"])
def deploy(request, _recent):
    """Runs a test on the stand-in and on the real server, so that the two cannot drift apart."""
    if request.param == "stand-in":
        yield request.getfixturevalue("local")
    else:
        yield from _serving(request.getfixturevalue("triton"), _recent, request.param)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `tritonbatch` in this process, in an empty folder. Returns its status and output."""
    from tritonbatch._cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text
        return status, text

    return run


@pytest.fixture
def inference():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The tests' networks are too small to gain from more.
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def reasons(caplog):
    """The warnings that the network wrappers have logged so far."""
    return lambda: [
        each.getMessage()
        for each in caplog.records
        if each.name == "tritonbatch" and each.levelno >= logging.WARNING
    ]
