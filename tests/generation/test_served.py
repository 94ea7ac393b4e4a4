"""`tb.Generator` on the real server: the clients of the vLLM backend, priority and the tools."""

import json
import queue
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
import urllib3
from generators import BLOCK_BYTES, ask, generated, network, text_of, write_generator
from harness import ROOT, Served, until

from tritonbatch._cli.tools.server import Server
from tritonbatch._cli.tools.strategy import write_copy
from tritonbatch._strategy import FILE_NAME
from tritonbatch.client import Client, InferenceError

# Each step notes its rows by the lengths of their prompts, and waits while the file "hold" exists.
WATCHED = """
    def postprocess(self, outputs, batch):
        import time

        with open(HERE / "steps", "a") as file:
            print(json.dumps(outputs["num_input_tokens"]), file=file)
        if (HERE / "hold").exists():
            time.sleep(0.3)
        return outputs
"""


@pytest.fixture(scope="module")
def chat(triton):
    """It has room for 128 tokens."""
    net, folder = network("llama"), triton.server.repository / "small-chat"
    write_generator(folder, net, f"max_state_bytes={8 * BLOCK_BYTES}", WATCHED)
    write_copy(folder / FILE_NAME)
    triton.control.load_model(folder.name)
    yield net, Served(triton, folder)
    triton.control.unload_model(folder.name)


def post(model, endpoint, body):
    url = f"{model.triton.server.url('http')}/v2/models/{model.name}/{endpoint}"
    return urllib3.request("POST", url, json=body, headers={"Connection": "close"})


def test_the_http_clients_of_the_vllm_backend(chat):
    net, model = chat
    settings = {"stream": False, "temperature": 0, "max_tokens": 9, "priority": 1}
    whole = post(model, "generate", {"text_input": "Hello", "parameters": settings}).json()
    assert whole["text_output"] == "Hello" + generated(net, "Hello", 9)
    body = {"text_input": "Hello", "stream": True, "sampling_parameters": '{"max_tokens": 9}'}
    lines = post(model, "generate_stream", body).data.split(b"\n")
    pieces = [json.loads(each[5:])["text_output"] for each in lines if each.startswith(b"data:")]
    assert (len(pieces), "".join(pieces)) == (9, generated(net, "Hello", 9))
    refused = post(model, "generate", {"text_input": "Hello", "parameters": {"top_p": "7"}})
    assert (refused.status, "'top_p' is '7'" in refused.json()["error"]) == (400, True)


@pytest.mark.parametrize("streams", [False, True])
def test_a_grpc_client_of_the_vllm_backend(chat, streams):
    """Like that backend's sample client, it sends numbers as text, and its settings twice."""
    net, model = chat
    settings = {"temperature": "0", "top_p": "0.95", "max_tokens": "7"}
    values = {
        "text_input": ("BYTES", np.array([b"Hello"], object)),
        "stream": ("BOOL", np.array([streams])),
        "sampling_parameters": ("BYTES", np.array([json.dumps(settings).encode()], object)),
        "exclude_input_in_output": ("BOOL", np.array([False])),
    }
    inputs = [
        grpc.InferInput(n, [1], kind).set_data_from_numpy(v) for n, (kind, v) in values.items()
    ]
    results, wanted = queue.SimpleQueue(), [grpc.InferRequestedOutput("text_output")]
    with grpc.InferenceServerClient(model.triton.address("grpc")) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer(model.name, inputs, outputs=wanted, parameters=settings)
        found = [results.get(timeout=60) for _ in range(7 if streams else 1)]
    text = b"".join(each.as_numpy("text_output")[0] for each in found).decode()
    assert text == ("" if streams else "Hello") + generated(net, "Hello", 7)


def test_an_urgent_row_evicts_a_bulk_one_which_resumes_with_the_same_text(chat):
    def streamed(prompt, count, level):
        request = ask(prompt, max_tokens=count, temperature=1, seed=3, ignore_eos=True)
        return "".join(map(text_of, model.client.stream(request | {"stream": [True]}, level)))

    def steps():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

    model = chat[1]
    log, hold = model.directory / "1" / "steps", model.directory / "1" / "hold"
    # Each prompt takes more than half of the cache.
    alone = [streamed("bulk" * 20, 40, 3), streamed("urgent" * 12, 20, 1)]
    log.write_text("")
    hold.touch()
    with ThreadPoolExecutor(2) as pool:
        try:
            bulk = pool.submit(streamed, "bulk" * 20, 40, 3)
            until(lambda: len(steps()) > 2)
            urgent = pool.submit(streamed, "urgent" * 12, 20, 1)
            until(lambda: [72] in steps())
        finally:
            hold.unlink()
        assert [bulk.result(60), urgent.result(60)] == alone
    first = steps().index([72])
    assert (steps()[first : first + 20], steps()[-1]) == ([[72]] * 20, [80])


def test_a_stream_that_is_dropped_or_refused_leaves_the_cache_free(chat):
    net, model = chat
    request = ask("Hello", max_tokens=120, ignore_eos=True) | {"stream": [True]}
    for _ in range(3):
        stream = model.client.stream(request)
        next(stream)
        stream.close()
    with pytest.raises(InferenceError, match="than max_state_bytes allows") as refused:
        list(model.client.stream(ask("Hello", max_tokens=130)))
    assert refused.value.code == "INVALID_ARG"
    (answer,) = model.client.stream(ask("Hi", max_tokens=120))
    assert text_of(answer) == generated(net, "Hi", 120)


def test_tokens_are_counted_and_the_dashboard_asks_only_for_what_is_reported(chat):
    def count(name):
        return sum(e.value for e in model.metrics() if e.name == f"tritonbatch_{name}_tokens_total")

    def reported():
        url, found = f"{model.triton.server.url('metrics')}/metrics", {}
        text = urllib3.request("GET", url, headers={"Connection": "close"}).data.decode()
        for name, labels in re.findall(rf'(?m)^(\w+){{(.*model="{model.name}".*)}}', text):
            found[name] = set(re.findall(r'(\w+)="', labels))
        return found

    model, names = chat[1], ("input", "cached", "output")
    time.sleep(1.2)  # By then, the earlier requests have been reported.
    expected = [count(name) + more for name, more in zip(names, (80, 32, 6), strict=True)]
    for _ in range(2):
        list(model.client.stream(ask("x" * 40, max_tokens=3, ignore_eos=True, cache_salt="a")))
    with pytest.raises(InferenceError):
        list(model.client.stream(ask("")))
    until(
        lambda: list(map(count, names)) == expected and "tritonbatch_refusals_total" in reported()
    )
    dashboard = json.loads((ROOT / "configs" / "deploy" / "grafana.json").read_text())
    for target in (each for panel in dashboard["panels"] for each in panel["targets"]):
        sums = re.findall(r"sum by \((.*?)\) \((?:rate\()?(\w+){", target["expr"])
        assert len(sums) == target["expr"].count("{") > 0
        for labels, name in sums:
            shown = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert shown <= set(labels.split(", ")) <= until(lambda n=name: reported().get(n)), name


def test_a_config_without_tensors_is_completed(tmp_path):
    net, config = network("gpt2"), 'backend: "python"\ninstance_group { kind: KIND_CPU }\n'
    write_generator(tmp_path / "m", net, config=config)
    with (
        Server(tmp_path, flags=["--exit-timeout-secs=2"]) as server,
        Client(server.url("grpc"), "m") as client,
    ):
        assert list(map(text_of, client.stream(ask("Hello")))) == [generated(net, "Hello")]


def test_check_bench_and_tune_take_a_generator(command, tmp_path):
    folder = write_generator(
        tmp_path / "models" / "m", network("gpt2", max_position_embeddings=2048)
    )
    assert command("plugin", folder)[0] == 0
    status, text = command("check", folder)
    assert (status, "errors: 0, warnings: 0" in text) == (0, True), text
    status, text = command("bench", folder, "--seconds=0.5", "--concurrency=2")
    assert (status, "first ms" in text) == (0, True), text
    status, text = command("tune", folder, "--time-limit=25", "--p95-ms=5000")
    assert status == 0, text
