import json
import subprocess
import sys

import pytest
from harness import ROOT, model_files, write_model
from tls import tls_relay

from tritonbatch._cli.tools import perf_analyzer
from tritonbatch._errors import ToolError

QUICK = ("--seconds", "0.4")


def test_it_starts_a_server_and_compares_two_models_under_mixed_priorities(command, tmp_path):
    for name in "ab":
        command("new", f"models/{name}", "--template", "priority")
    status, text = command(
        "bench", "models/a", "models/b", "--concurrency=4,8", "--priorities=1:1,3:3", *QUICK
    )
    assert status == 0, text
    assert "[4/4] b, 8 at once" in text
    assert "a / b" in (tmp_path / "bench/results.md").read_text()
    results = json.loads((tmp_path / "bench/results.json").read_text())["results"]
    points = [(each["priority"], each["concurrency"]) for each in results if each["model"] == "b"]
    assert points == [(1, 1), (3, 3), (1, 2), (3, 6)]
    assert all(each["throughput"] > 0 and 0 < each["p50_ms"] <= each["p99_ms"] for each in results)
    assert all(1 <= each["rows_per_call"] <= 8 and each["padding_share"] < 1 for each in results)
    assert max(each["padding_share"] for each in results) > 0
    assert "rows in a call" in text
    assert (tmp_path / "bench/latency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_running_server_gets_the_samples_byte_for_byte(command, served, tmp_path, protocol):
    body = """
    def check(self, request):
        note({}, seen=repr((request["text"].tolist(), request["x"].tolist())))
    def predict(self, batch):
        return {"y": batch["x"].sum(1)}
    """
    model = served("text BYTES [1]; x FP16 [-1]", "y FP32 [1]", body, batching="")
    samples = [
        {"text": "é\0", "x": [0.5]},
        {"text": "", "x": [1, 2]},
        {"text": "b", "x": [1, 2, 3]},
    ]
    (tmp_path / "s.json").write_text(json.dumps(samples))
    url = model.triton.server.url(protocol)
    status, text = command(
        "bench", model.name, "--url", url, "--samples=s.json", "--concurrency=2", *QUICK
    )
    assert status == 0, text
    seen = [call["seen"] for call in model.calls()]
    assert set(seen[2:]) == {
        repr(([[s["text"].encode()]], [list(map(float, s["x"]))])) for s in samples
    }
    assert "has no levels" in command("bench", model.name, "--url", url, "--priorities=1:1")[1]


def test_mistakes_are_named(command, triton):
    assert "add --url" in command("bench", "absent")[1]
    assert "absent" in command("bench", "absent", "--url", triton.server.url("grpc"))[1]
    assert "uniform:LOW,HIGH" in command("bench", "m", "--lengths", "normal:3")[1]
    assert command("bench", "m", "--concurrency", "0")[0] == 2


def test_a_wheel_with_another_hash_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(perf_analyzer, "_SHA256", "0" * 64)
    with pytest.raises(ToolError, match="SHA-256"):
        perf_analyzer._unpack(tmp_path / "perf_analyzer")
    assert not list(tmp_path.iterdir())


def test_the_gpu_benchmarks_rehearse_with_no_triton():
    code = "import sys; sys.modules['tritonclient'] = None; from perf.gpu import SECTIONS\n"
    code += "print([len([*SECTIONS[name]()]) for name in ('collate', 'MiniLM', 'Llama')])"
    ran = subprocess.run(
        [sys.executable, "-c", code, "cpu"], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.stdout.endswith("[2, 1, 3]\n"), ran.stderr


def test_what_the_model_raises_is_shown_since_its_log_is_not(command, tmp_path):
    body = "def predict(self, batch): raise KeyError('mine')"
    write_model(tmp_path / "m", *model_files("x FP32 [-1]", "y FP32 [1]", body))
    status, text = command("bench", "m")
    assert (status, "KeyError: 'mine'" in text, "--lengths" in text) == (1, True, True), text


def test_an_https_url_is_measured_over_tls(command, served, tmp_path, monkeypatch):
    model = served(
        "x FP32 [1]", "y FP32 [1]", "def predict(s, b): return {'y': b['x']}", batching=""
    )
    with tls_relay(model.triton.server.ports["http"], tmp_path) as (port, certificate):
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        url = f"https://127.0.0.1:{port}"
        status, text = command("bench", model.name, "--url", url, "--concurrency=1", *QUICK)
    assert status == 0, text
