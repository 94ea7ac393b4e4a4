import asyncio
import contextlib
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from harness import Served, failed, is_before, model_files, needs, ramp, same, until, write_model

from tritonbatch._cli.tools.server import Server, free_ports
from tritonbatch.client import AsyncClient, Client, InferenceError

BODY = """
inputs = {"ids": tb.Input(lengths="n", bounds=(0, 9999)), "text": tb.Input(default="")}
outputs = {"twice": tb.Output(like="ids")}
def check(self, request):
    note(request, **request.parameters)
def predict(self, batch):
    time.sleep(1.0 * (batch["ids"] == 9999).any().item())
    return {"twice": batch["ids"] * 2, "length": batch["n"], "echo": batch["text"]}
def execute(self, requests):
    (HERE / "timeout").write_text(str(requests[0].timeout()))
    return super().execute(requests)
"""


class Blocking:
    """An AsyncClient behind the interface of Client."""

    def __init__(self, *arguments, **options):
        self.client = AsyncClient(*arguments, **options)
        self.loop = asyncio.new_event_loop()

    def infer(self, *arguments, **options):
        return self.loop.run_until_complete(self.client.infer(*arguments, **options))

    def close(self):
        self.loop.run_until_complete(self.client.close())
        self.loop.close()


@pytest.fixture(scope="module")
def model(triton):
    files = model_files(
        "ids INT32 [-1]; text BYTES [1] optional: true",
        "twice INT32 [-1]; length INT64 [1]; echo BYTES [1]",
        BODY,
        max_batch_size=16,
        batching="priority_levels: 3 default_priority_level: 2",
    )
    directory = triton.load(*files)
    yield Served(triton, directory)
    triton.control.unload_model(directory.name)


@pytest.fixture(params=[(k, p) for k in (Client, Blocking) for p in ("grpc", "http")], ids=str)
def connect(request, model):
    kind, protocol = request.param
    clients = []
    model.calls()

    def make(name=model.name, url=None, **options):
        clients.append(kind(url or model.triton.server.url(protocol), name, **options))
        return clients[-1]

    make.protocol = protocol
    yield make
    for client in clients:
        client.close()


def test_lists_strings_and_tensors_take_the_config_s_types(connect, model):
    client = connect()
    result = client.infer({"ids": [[1], [2], [3]], "text": ["a", "é\0", b"\xff"]})
    assert result["echo"].tolist() == [[b"a"], ["é\0".encode()], [b"\xff"]]
    assert model.calls() == [{"ids": [3, 1], "text": [3, 1]}]
    result = client.infer(
        {"ids": torch.tensor([4, 5]), "text": bytearray(b"one")}, outputs=["twice"]
    )
    assert list(result) == ["twice"]
    assert result["twice"].dtype == np.int32
    result["twice"] += 1
    same(result["twice"], [[9, 11]])


def test_a_large_batch_is_cut_and_rejoined_in_order(connect, model):
    ids = ramp(100, 3, dtype=np.int64)
    same(connect(concurrency=3).infer({"ids": ids})["twice"], ids * 2)
    assert sorted(call["ids"][0] for call in model.calls()) == [4] + [16] * 6


def test_samples_of_different_lengths(connect):
    rows = [[1, 2, 3], [4], [5], [6, 7]]
    client = connect()
    result = client.infer({"ids": rows})
    assert [row.tolist() for row in result["twice"]] == [[2 * n for n in row] for row in rows]
    same(result["length"], [[3], [1], [1], [2]])
    results = client.infer([{"ids": row} for row in rows])
    assert [each["length"].item() for each in results] == [3, 1, 1, 2]
    assert client.infer([]) == []


def test_settings_come_from_the_constructor_or_the_call(connect, model):
    client = connect(priority="bulk", levels={"bulk": 3}, timeout=30, parameters={"a": 1, "b": "x"})
    timeouts = []
    for options in ({}, {"priority": 1, "timeout": 20, "parameters": {"b": True}}):
        client.infer({"ids": [1]}, **options)
        timeouts.append((model.directory / "timeout").read_text())
    seen = [(call["priority_level"], call["a"], call["b"]) for call in model.calls()]
    assert seen == [(3, 1, "x"), (1, 1, True)]
    assert timeouts == (["0", "0"] if is_before("23.12") else ["30000000", "20000000"])


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"ids": [1]}, {"priority": 5}, "5, expected a level from 1 to 3"),
        ({"ids": [1]}, {"priority": -1}, "from 1 to 3"),
        ({"ids": [1]}, {"priority": "now"}, "a key of levels"),
        ({"ids": [1]}, {"outputs": ["nope"]}, "'nope'"),
        ({"ids": [1]}, {"parameters": {"sequence_id": 1}}, "'sequence_id' is reserved"),
        ({"ids": [1]}, {"parameters": {"triton_x": 1}}, "'triton_x' is reserved"),
        ({"ids": [1]}, {"parameters": {"n": 2**63}}, "64 bits"),
        ({"ids": [1.5]}, {}, "'ids' holds float values, expected INT32"),
        ({"ids": [2**31]}, {}, "'ids' holds values that do not fit INT32"),
        ({"ids": [[[1]]]}, {}, r"\[1, 1, 1\], expected \[rows, -1\]"),
        ({"ids": [1], "text": [7]}, {}, "'text' holds a value of type int"),
        ({"ids": [1], "text": [{"a": 1}]}, {}, r"'text' holds a dict.*json\.dumps"),
        ({"ids": [[1], [2]], "text": "a"}, {}, "rows"),
        ({"idz": [1]}, {}, "'idz'"),
        ({}, {}, "'ids' is missing"),
    ],
)
def test_mistakes_are_refused_before_sending(model, inputs, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        model.client.infer(inputs, **options)


def test_errors_have_the_same_codes_everywhere(connect):
    def error(make):
        with pytest.raises(InferenceError) as caught:
            make()
        return caught.value

    failed(error(lambda: connect().infer({"ids": [[1]] * 40 + [[-1]]})), "INVALID_ARG", "holds -1")
    failed(error(lambda: connect().infer({"ids": [9999]}, timeout=0.1)), "DEADLINE_EXCEEDED")
    assert "absent" in error(lambda: connect("absent").infer({})).message
    nowhere = f"{connect.protocol}://127.0.0.1:{free_ports(1)[0]}"
    failed(error(lambda: connect(url=nowhere).infer({})), "UNAVAILABLE")


def test_the_level_travels_natively_too(served):
    policy = "priority_queue_policy { key: 3 value { default_timeout_microseconds: 1000 } }"
    batching = f"priority_levels: 3 default_priority_level: 1 {policy}"
    body = "def predict(self, batch):\n    time.sleep(0.5)\n    return {'y': batch['x']}"
    model = served("x FP32 [1]", "y FP32 [1]", body, batching=batching, max_batch_size=1)
    for protocol in ("grpc", "http"):
        with Client(model.triton.server.url(protocol), model.name) as client:
            same(client.infer({"x": [1, 2]}, 2)["y"], [[1], [2]])
            with pytest.raises(InferenceError, match="timeout expired"):  # Triton's own queue
                client.infer({"x": [1, 2, 3]}, 3)


def test_a_header_in_any_case_is_sent(connect):
    same(connect(headers={"Authorization": "Bearer a"}).infer({"ids": [1]})["twice"], [[2]])


def test_a_request_too_large_for_http_is_cut_by_bytes(connect, model, monkeypatch):
    monkeypatch.setattr("tritonbatch.client._protocols.Address.most_bytes", 150)
    ids, text = ramp(6, 3, dtype=np.int64), ["a"] * 5 + ["b" * 200]
    same(connect().infer({"ids": ids, "text": text})["twice"], ids * 2)
    assert sorted(call["ids"][0] for call in model.calls()) == [1, 1, 1, 3]


def test_clients_follow_a_server_that_goes_away_and_comes_back_changed(tmp_path):
    def serving(rows):
        (folder / "config.pbtxt").write_text(config.replace("size: 8", f"size: {rows}"))
        return Server(tmp_path, ports, ["--disable-auto-complete-config", "--exit-timeout-secs=1"])

    def works(client):
        with contextlib.suppress(InferenceError):
            return client.infer({"x": [1] * 8})["y"].shape == (8, 1)

    body = """
    def execute(self, requests):
        import triton_python_backend_utils as pb
        return [pb.InferenceResponse([pb.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
    """
    config, source = model_files("x FP32 [1]", "y FP32 [1]", body, max_batch_size=8, batching="")
    folder = write_model(tmp_path / "m", config, source.replace("(tb.Model)", ""))
    ports = free_ports(3)
    with contextlib.ExitStack() as stack:
        with serving(8) as server:
            kinds = [(kind, server.url(p)) for kind in (Client, Blocking) for p in ("grpc", "http")]
            clients = [stack.enter_context(contextlib.closing(k(url, "m"))) for k, url in kinds * 2]
            assert all(map(works, clients))
        assert not any(map(works, clients[:4]))  # The others never learn that it was away.
        with serving(2):
            for client in clients:
                until(lambda client=client: works(client))


def test_only_what_is_unavailable_is_retried_and_only_so_often(connect_to):
    body = """
    def execute(self, requests):
        import triton_python_backend_utils as pb
        x = requests[0].inputs()[0].as_numpy()
        note({}, at=time.monotonic())
        if len((HERE / "calls").read_text().splitlines()) > abs(x.item()):
            return [pb.InferenceResponse([pb.Tensor("y", x)])]
        code = pb.TritonError.UNAVAILABLE if x.item() > 0 else pb.TritonError.INTERNAL
        return [pb.InferenceResponse([], pb.TritonError("not now", code))]
    """
    model, client = connect_to("x INT32 [1]", "y INT32 [1]", body, retries=3)
    same(client.infer({"x": 3})["y"], [[3]])
    waits = np.diff([call["at"] for call in model.calls()])
    assert (waits >= [0.05, 0.1, 0.2]).all()
    for failures, code, attempts in ((4, "UNAVAILABLE", 4), (-1, "INTERNAL", 1)):
        with pytest.raises(InferenceError) as raised:
            client.infer({"x": failures})
        assert (raised.value.code, len(model.calls())) == (code, attempts)


@pytest.fixture(params=[(k, p) for k in (Client, Blocking) for p in ("grpc", "http")])
def connect_to(request, served):
    kind, protocol = request.param
    if protocol == "http":
        needs("23.12", "error codes over HTTP")
    with contextlib.ExitStack() as stack:

        def connect(*files, **options):
            model = served(*files, batching="", base="object")
            client = kind(model.triton.server.url(protocol), model.name, **options)
            return model, stack.enter_context(contextlib.closing(client))

        yield connect


def test_closing_ends_the_connections_although_an_error_is_kept(triton):
    def connections():
        peers = (each.raddr for each in psutil.Process().net_connections())
        return sum(each[1:] == (triton.server.ports["http"],) for each in peers)

    before = connections()
    with pytest.raises(InferenceError) as kept:
        Client(triton.server.url("http"), "absent")
    assert "absent" in kept.value.message
    assert connections() <= before


def test_a_ca_file_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "notes.pem").write_text("no certificate")
    for name in ("notes.pem", "absent.pem"):
        with pytest.raises(ValueError, match=f"{name} cannot be read"):
            Client("grpcs://127.0.0.1:1", "m", ca_file=tmp_path / name)
    with pytest.raises(ValueError, match="must start with grpcs"):
        Client("grpc://127.0.0.1:1", "m", ca_file=tmp_path / "notes.pem")


def test_a_bad_url_is_refused():
    with pytest.raises(ValueError, match="grpc://host:port"):
        Client("localhost:8001", "m")


def test_the_client_and_help_do_not_import_torch():
    code = """
import contextlib, sys, tritonbatch.client
from tritonbatch._cli.main import main
for command in ([], ["new"], ["check"], ["serve"], ["bench"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit("torch" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout.count("usage: tritonbatch")) == (0, 5), ran.stderr
