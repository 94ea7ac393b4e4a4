"""What an operator relies on: the log, text encodings, threads, warm-ups and readiness."""

import pytest
import tritonclient.grpc as grpc
import urllib3
from harness import SERVER_FLAGS, Served, Triton, model_files, needs, same, until

from tritonbatch._cli.tools import server as servers

TALKATIVE = """
def load(self):
    (HERE / "words").write_bytes("犬".encode())
    self.word = open(HERE / "words").read()
    print("printed", self.word)
    self.net = tb.unpadded(torch.nn.Identity())
def predict(self, batch):
    return {"y": [self.word] * len(batch["x"])}
"""


def test_on_a_plain_server_text_is_utf_8_and_the_library_s_warnings_reach_the_log(
    tmp_path, monkeypatch, release
):
    def without_start_up_code(scratch):
        programs = python_for_models(scratch)
        (code,) = programs.parent.rglob("_tritonbatch_start_up.py")
        code.write_text(code.read_text().partition("locale.setlocale")[0])
        return programs

    python_for_models = servers._python_for_models
    monkeypatch.setattr(servers, "_python_for_models", without_start_up_code)
    monkeypatch.setenv("LC_ALL", "C")
    with servers.Server(tmp_path, flags=SERVER_FLAGS) as server:
        triton = Triton(server)
        model = Served(triton, triton.load(*model_files("x FP32 [1]", "y BYTES [1]", TALKATIVE)))
        assert model.infer({"x": 1})["y"].item().decode() == "犬"
        until(lambda: "printed 犬" in server.log)
        warned = [line for line in server.log.splitlines() if "tb.unpadded" in line]
        assert [line[0] for line in warned] == ["W"]


THREADS = """
options = tb.Options(arrays="numpy", scheduler="{}")
def load(self):
    import onnxruntime, torch
    self.at_load = torch.get_num_threads()
def predict(self, batch):
    import threadpoolctl, torch
    pools = {{each["num_threads"] for each in threadpoolctl.threadpool_info()}}
    for_sessions = int(os.environ["ORT_INTRA_OP_NUM_THREADS"])
    return {{"y": [[self.at_load, torch.get_num_threads(), for_sessions, *pools]]}}
"""


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_instance_threads_holds_for_every_library_from_load_on(served, scheduler, monkeypatch):
    if scheduler == "preemptive":
        needs("24.06", "the preemptive scheduler")
    extra = 'parameters { key: "instance_threads" value { string_value: "3" } }'
    model = served(
        "x INT64 [1]", "y INT64 [4]", THREADS.format(scheduler), batching="", extra=extra
    )
    same(model.infer({"x": 1})["y"], [[3, 3, 3, 3]])


WARMED = """
options = tb.Options(arrays="numpy", scheduler="{}")
inputs = {{"text": tb.Input(decode=tb.decode.json())}}
def predict(self, batch):
    return {{"y": 1 // int(batch["x"].sum()) * batch["x"]}}
"""


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_a_warm_up_that_would_crash_the_server_is_refused_first(triton, scheduler):
    if scheduler == "preemptive":
        needs("24.06", "the preemptive scheduler")
    extra = """model_warmup { name: "first" batch_size: 2
      inputs { key: "x" value { data_type: TYPE_INT8 dims: [1] input_data_file: "x" } }
      inputs { key: "text" value { data_type: TYPE_STRING dims: [1] input_data_file: "text" } } }"""
    files = model_files(
        "x INT8 [1]; text BYTES [1]", "y INT8 [1]", WARMED.format(scheduler), extra=extra
    )
    with pytest.raises(grpc.InferenceServerException):
        triton.load(*files, name := f"warmed_{scheduler}")  # Its files are missing.
    (folder := triton.server.repository / name / "warmup").mkdir()
    for x, text, words in ((0, b"7", "ZeroDivisionError"), (1, b"{", "JSON"), (1, b"7", None)):
        (folder / "x").write_bytes(bytes([x]))
        (folder / "text").write_bytes(b"\1\0\0\0" + text)
        if words:
            with pytest.raises(grpc.InferenceServerException, match=f"'first' fails.*{words}"):
                triton.control.load_model(name)
    triton.control.load_model(name)
    assert triton.state(name) == "READY"
    triton.control.unload_model(name)


# From 26.03 on, Triton looks for the hook as this `initialize` does.
READINESS = """
options = tb.Options(arrays="numpy")
def initialize(self, args):
    super().initialize(args | {{"model_instance_kind": "{}"}})
    self.is_found = hasattr(self, "is_ready")
def predict(self, batch):
    return {{"y": [[self.is_found, self.is_ready()]]}}
{}
"""


@pytest.mark.parametrize(
    ("kind", "own", "is_found"),
    [
        ("CPU", "", False),
        ("MODEL", "", True),
        ("CPU", "def is_ready(self): return super().is_ready()", True),
    ],
)
def test_triton_finds_the_readiness_hook_only_where_it_is_needed(served, kind, own, is_found):
    model = served("x INT64 [1]", "y BOOL [2]", READINESS.format(kind, own), batching="")
    same(model.infer({"x": 1})["y"], [[is_found, True]])


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_priority_counts_on_the_generate_endpoint_too(served, scheduler):
    if scheduler == "preemptive":
        needs("24.06", "the preemptive scheduler")
    body = f"""
    options = tb.Options(scheduler="{scheduler}")
    def predict(self, batch): return {{"y": batch["x"]}}
    """
    levels = "priority_levels: 3 default_priority_level: 2"
    model = served("x FP32 [1]", "y FP32 [1]", body, batching=levels)
    url = f"{model.triton.server.url('http')}/v2/models/{model.name}/generate"
    for priority in (1, 3, 3, 9, 0, "high"):
        request = {"x": 5, "parameters": {"priority": priority}}
        reply = urllib3.request("POST", url, json=request, headers={"Connection": "close"})
        assert reply.json()["y"] == 5

    def counts():
        found = (each for each in model.metrics() if each.name == "tritonbatch_requests_total")
        return {each.labels["level"]: each.value for each in found}

    until(lambda: sum(counts().values()) == 6)
    assert counts() == {"1": 1, "2": 3, "3": 2}
