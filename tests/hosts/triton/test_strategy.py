"""The batch strategy on the real server, under plain Python models that report what they get."""

import contextlib
import itertools
import json
import re
import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import pytest
import tritonclient.grpc as grpc
import urllib3
from grpc import RpcError
from harness import SERVER_FLAGS, Triton, model_files, until, write_model

from tritonbatch import _strategy
from tritonbatch._cli.tools.server import Server, embedded_root
from tritonbatch._cli.tools.strategy import library, write_copy
from tritonbatch._errors import ConfigError
from tritonbatch._spec.config import ARRIVAL_PARAMETER, LEVEL_PARAMETER

LEVELS = "priority_levels: 3 default_priority_level: 2"
SEQUENCES = "sequence_batching { oldest { max_candidate_sequences: 2 } }"
SOURCE = """
import json, time
from pathlib import Path
import numpy as np
import triton_python_backend_utils as pb

HERE = Path(__file__).parents[1]

class TritonPythonModel:
    def execute(self, requests):
        seen = [[each.request_id(), each.parameters()] for each in requests]
        with open(HERE / "lists", "a") as file:
            print(json.dumps(seen), file=file)
        while (HERE / "gate").exists():
            time.sleep(0.002)
        return [pb.InferenceResponse([pb.Tensor("y", np.ones((1, 1), "f"))]) for _ in requests]
"""
# This model uses tritonbatch, and writes down whether it expects the strategy.
EXPECTANT = f"""{SOURCE}
    def initialize(self, args):
        from tritonbatch import _strategy
        folder = Path(args["model_repository"], args["model_version"])
        config = json.loads(args["model_config"])
        active = _strategy.is_active(folder, config, _strategy.running_backend())
        (HERE / "expects").write_text(str(active))
"""
NAMES = (f"strategy{number}" for number in itertools.count())


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def budget(value):
    return parameter("max_list_elements", value)


def tensor(name, array):
    kind = "BYTES" if array.dtype == object else "FP32"
    return grpc.InferInput(name, array.shape, kind).set_data_from_numpy(array)


def fetch(url, body=None, headers=None):
    """Closes its connection, because Triton does not stop while one is open."""
    headers = {"Connection": "close", **(headers or {})}
    return urllib3.request("POST" if body else "GET", url, json=body, headers=headers)


class Seen(NamedTuple):
    id: str
    text: str  # the parameters, as JSON

    @property
    def parameters(self):
        return json.loads(self.text)


class Model:
    def __init__(
        self, triton, inputs="x FP32 [-1]", *, batching=LEVELS, source=SOURCE, copy=".", **more
    ):
        """`copy` is the folder, within the model's, that gets the strategy. None leaves it out."""
        self.triton = triton
        self.name = next(NAMES)
        self.config, _ = model_files(inputs, "y FP32 [1]", "", batching=batching, **more)
        self.directory = write_model(triton.server.repository / self.name, self.config, source)
        if copy:
            write_copy(self.directory / copy / _strategy.FILE_NAME)

    def __enter__(self):
        self.triton.control.load_model(self.name)
        return self

    def __exit__(self, *_):
        self.triton.control.unload_model(self.name)

    def send(self, id="", size=1, inputs=None, **options):
        answer = Future()
        inputs = inputs or {"x": np.ones((1, size), "f")}
        self.triton.control.async_infer(
            self.name,
            [tensor(*each) for each in inputs.items()],
            lambda result, error: answer.set_exception(error) if error else answer.set_result(0),
            request_id=id,
            **options,
        )
        return answer

    def post(self, headers=None, **parameters):
        x = {"name": "x", "shape": [1, 1], "datatype": "FP32", "data": [1]}
        url = f"{self.triton.server.url('http')}/v2/models/{self.name}/infer"
        body = {"inputs": [x], "parameters": parameters}
        return fetch(url, body, headers)

    def lists(self):
        """The lists that `execute` has been given since the last look."""
        path = self.directory / "lists"
        lines = path.read_text().splitlines()
        path.unlink()
        return [[Seen(*each) for each in json.loads(line)] for line in lines]

    def ids(self):
        return [" ".join(each.id for each in requests) for requests in self.lists()]

    def last(self):
        return self.lists()[-1][-1]

    def sees(self, **options):
        self.send(**options).result(30)
        return self.last().parameters

    def waiting(self):
        text = fetch(f"{self.triton.server.url('metrics')}/metrics").data.decode()
        return int(re.search(rf'pending_request_count{{model="{self.name}".*}} (\d+)', text)[1])

    @contextlib.contextmanager
    def busy(self, **first):
        """Keeps the instance in a call. Yields a function that puts one request in the queue."""
        gate, lists = self.directory / "gate", self.directory / "lists"
        gate.touch()
        answers = [self.send("first", **first)]

        def queue(*arguments, **options):
            answers.append(self.send(*arguments, **options))
            until(lambda: self.waiting() == len(answers) - 1)

        try:
            until(lambda: lists.exists() and lists.read_text().endswith("\n"))
            lists.unlink()
            yield queue
        finally:
            gate.unlink()
        for answer in answers:
            answer.result(30)


@pytest.fixture(scope="module")
def model(triton):
    with Model(triton, extra=budget(100)) as loaded:
        yield loaded


def test_the_model_sees_the_native_level_on_both_protocols(model):
    for sent, level in {1: 1, 2: 2, 3: 3, 0: 2, 9: 2}.items():
        assert model.sees(priority=sent)[LEVEL_PARAMETER] == level
        assert model.post(priority=sent).status == 200
        assert model.last().parameters[LEVEL_PARAMETER] == level


def test_the_client_s_own_parameters_keep_their_meaning(model):
    for level in (3, 0, "1"):
        sent = {LEVEL_PARAMETER: level, "tone": "dry"}
        found = model.sees(priority=1, parameters=sent)
        assert found == {**sent, ARRIVAL_PARAMETER: found[ARRIVAL_PARAMETER]}


def test_the_time_is_when_a_list_is_formed_on_the_model_s_own_clock(model):
    with model.busy() as queue:
        queue()
        still_busy = time.monotonic_ns()
    assert still_busy < model.last().parameters[ARRIVAL_PARAMETER] < time.monotonic_ns()


def test_a_list_ends_before_the_budget_and_an_urgent_request_overtakes_the_rest(model):
    with model.busy() as queue:
        for id, size in zip("abcdef", (40, 40, 40, 150, 10, 90), strict=True):
            queue(id, size, priority=3)
        queue("urgent", 20, priority=1)
    lists = model.lists()
    assert [" ".join(each.id for each in one) for one in lists] == ["urgent a b", "c", "d", "e f"]
    # The strategy saw c, d and e twice: at the end of one list, and at the start of the next.
    for each in itertools.chain(*lists):
        assert (each.text.count(LEVEL_PARAMETER), each.text.count(ARRIVAL_PARAMETER)) == (1, 1)


def test_all_rows_of_all_inputs_count_and_models_keep_their_own_budgets(triton, model):
    inputs = {"x": np.ones((2, 2), "f"), "text": np.array([[b"long" * 99]] * 2, object)}
    with (
        Model(triton, "x FP32 [-1]; text BYTES [1]", extra=budget(12), copy="1") as other,
        other.busy(inputs=inputs) as queue_other,
        model.busy() as queue,
    ):
        for id in "abc":
            queue_other(id, inputs=inputs)
            queue(id, 33)
    assert (other.ids(), model.ids()) == (["a b", "c"], ["a b c"])


def test_a_queue_policy_makes_the_budget_hold_without_levels(triton):
    policy = "default_queue_policy { max_queue_size: 9 }"
    with Model(triton, batching=policy, extra=budget(100)) as model, model.busy() as queue:
        for id in "abc":
            queue(id, 50)
        config = triton.control.get_model_config(model.name, as_json=True)["config"]
    lists = model.lists()
    assert [len(each) for each in lists] == [2, 1]
    assert list(lists[0][0].parameters) == [ARRIVAL_PARAMETER]
    assert _strategy.budget_advice(config) is None


def test_without_either_triton_adds_to_a_list_past_the_budget(triton):
    def exceeds_the_budget():
        with model.busy() as queue:
            for id in "abc":
                queue(id, 60)
        return max(map(len, model.lists())) > 1

    with Model(triton, batching="", extra=budget(100)) as model:
        until(exceeds_the_budget)  # two requests that Triton finds together are kept apart
        config = triton.control.get_model_config(model.name, as_json=True)["config"]
    assert "priority_levels: 1" in _strategy.budget_advice(config)


@pytest.mark.parametrize("text", ["", "0", "-5", "+5", "4k", "1e3", "1_0", "1 0", "٣", "9" * 19])
def test_a_malformed_budget_is_refused_at_load_with_the_fix(triton, text):
    with pytest.raises(ConfigError) as expected:
        _strategy.max_list_elements({"max_list_elements": text})
    with pytest.raises(grpc.InferenceServerException) as found, Model(triton, extra=budget(text)):
        pass
    assert str(expected.value).replace("٣", "??") in found.value.message()


def test_each_step_of_an_ensemble_gets_its_own_level(triton):
    few = Model(triton, "x FP32 [1]", batching="priority_levels: 2 default_priority_level: 1")
    many = Model(triton, "x FP32 [1]")
    ensemble = Model(triton, copy=None)
    steps = [
        f'step {{ model_name: "{step.name}" model_version: -1 '
        f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}'
        for step, source, target in ((few, "x", "between"), (many, "between", "y"))
    ]
    (ensemble.directory / "config.pbtxt").write_text(
        'platform: "ensemble" max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: 1 } '
        'output { name: "y" data_type: TYPE_FP32 dims: 1 } '
        f"ensemble_scheduling {{ {' '.join(steps)} }}"
    )
    with few, many, ensemble:
        for sent, levels in {3: (1, 3), 2: (2, 2), 0: (1, 2)}.items():
            ensemble.send(priority=sent).result(30)
            first, second = few.last().parameters, many.last().parameters
            assert (first[LEVEL_PARAMETER], second[LEVEL_PARAMETER]) == levels
            assert first[ARRIVAL_PARAMETER] < second[ARRIVAL_PARAMETER]


def test_warm_up_passes_it_by_and_a_model_without_rows_is_served(triton):
    warm_up = (
        'model_warmup { name: "w" batch_size: 1 '
        'inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }'
    )
    extra = warm_up + budget(2) + parameter("TRITON_BATCH_STRATEGY_PATH", "PATH")
    model = Model(triton, "x FP32 [3]", max_batch_size=0, extra=extra, copy=None)
    write_copy(named := model.directory / "named.so")
    (model.directory / "config.pbtxt").write_text(model.config.replace('"PATH"', f'"{named}"'))
    with model:
        assert model.last().parameters == {}
        assert model.sees(inputs={"x": np.ones(3, "f")}, priority=3)[LEVEL_PARAMETER] == 3


@pytest.mark.parametrize("scheduler", ["", SEQUENCES], ids=["none", "sequences"])
def test_only_the_dynamic_batcher_calls_it(triton, scheduler):
    extra = scheduler + budget(1)
    sequence = {"sequence_id": 7, "sequence_start": True, "sequence_end": True} if scheduler else {}
    with Model(triton, batching=None, extra=extra, source=EXPECTANT) as model:
        assert model.sees(size=5, **sequence) == {}
    assert (model.directory / "expects").read_text() == "False"


def test_it_is_refreshed_reloaded_and_unloaded_under_a_running_server(triton):
    model = Model(triton, extra=budget(" 1 "))
    copy = model.directory / _strategy.FILE_NAME
    copy.write_bytes(library().read_bytes() + b"an older build")
    with model:
        write_copy(copy)
        assert model.sees(priority=1)[LEVEL_PARAMETER] == 1
        (model.directory / "config.pbtxt").write_text(model.config.replace('" 1 "', '"2"'))
        triton.control.load_model(model.name)
        with model.busy() as queue:
            for id in "abc":
                queue(id)
            triton.control.unload_model(model.name)  # it waits for the requests in the queue
    assert model.ids() == ["a b", "c"]
    until(lambda: triton.state(model.name) == "UNAVAILABLE")


@pytest.fixture(scope="module")
def supplying(tmp_path_factory, release):
    """A server as `serve` starts it, which also forwards headers and has a response cache."""
    flags = [
        *SERVER_FLAGS,
        "--http-header-forward-pattern=triton_.*",
        "--grpc-header-forward-pattern=triton_.*",
        f"--cache-directory={embedded_root() / 'tritonserver' / 'caches'}",
        "--cache-config=local,size=1048576",
    ]
    with Server(tmp_path_factory.mktemp("supplied"), flags=flags, supply_strategy=True) as server:
        yield Triton(server)
        assert server.process.poll() is None, "the server crashed"


@pytest.fixture(scope="module")
def supplied(supplying):
    with Model(supplying, source=EXPECTANT, copy=None) as loaded:
        yield loaded


def test_a_supplied_strategy_serves_a_tritonbatch_model_which_expects_it(supplied):
    assert supplied.sees(priority=3)[LEVEL_PARAMETER] == 3
    assert (supplied.directory / "expects").read_text() == "True"
    assert not list(supplied.directory.rglob("*.so"))


def test_a_model_on_a_server_that_supplies_none_expects_none(triton):
    with Model(triton, source=EXPECTANT, copy=None) as model:
        assert model.sees(priority=3) == {}
    assert (model.directory / "expects").read_text() == "False"


@pytest.mark.parametrize(
    ("text", "imports"),
    [
        ("import json  # not tritonbatch\nimport tritonbatch_tools, my.tritonbatch\n", False),
        ("\ufeffimport json,tritonbatch\r\n", True),
        ("if True:\n\tfrom tritonbatch.decode import image", True),
    ],
)
def test_a_supplied_strategy_leaves_other_models_alone(supplying, text, imports):
    model = Model(supplying, copy=None, extra="" if imports else budget("its own business"))
    (model.directory / "1" / "helpers.py").write_bytes(text.encode())
    with model:
        assert bool(model.sees(priority=3)) == imports
    assert _strategy.imports_tritonbatch(model.directory / "1") == imports


def test_a_model_s_own_strategy_comes_before_the_supplied_one(supplying):
    model = Model(supplying, source=EXPECTANT, copy=None)
    # To Triton, a library with none of the hooks is a strategy that does nothing.
    other = embedded_root() / "tritonserver" / "caches" / "local" / "libtritoncache_local.so"
    (model.directory / _strategy.FILE_NAME).symlink_to(other)
    with model:
        assert model.sees(priority=3) == {}
    assert (model.directory / "expects").read_text() == "False"


def test_a_client_cannot_set_the_time(supplied):
    forged = {ARRIVAL_PARAMETER: 1}
    assert "reserved" in supplied.post(**forged).json()["error"]
    request = grpc.service_pb2.ModelInferRequest(model_name=supplied.name)
    request.inputs.add(name="x", datatype="FP32", shape=[1, 1]).contents.fp32_contents.append(1)
    request.parameters[ARRIVAL_PARAMETER].int64_param = 1
    stub = supplied.triton.control._client_stub
    with pytest.raises(RpcError, match="reserved"):
        stub.ModelInfer(request)
    (streamed,) = stub.ModelStreamInfer(iter([request]))
    assert "reserved" in streamed.error_message

    before = time.monotonic_ns()
    header = {ARRIVAL_PARAMETER: "1"}
    supplied.send(headers=header).result(30)
    assert supplied.post(headers=header).status == 200
    for (seen,) in supplied.lists():
        assert f'"{ARRIVAL_PARAMETER}":"1"' in seen.text  # Triton does forward such a header
        assert seen.parameters[ARRIVAL_PARAMETER] > before

    url = f"{supplied.triton.server.url('http')}/v2/models/{supplied.name}/generate"
    for body in ({"x": 1, **forged}, {"x": 1, "parameters": forged}):
        assert fetch(url, body).status == 200
        seen = supplied.last()
        assert f'"{ARRIVAL_PARAMETER}":1,' in seen.text  # this endpoint refuses no name
        assert seen.parameters[ARRIVAL_PARAMETER] > before


def test_the_response_cache_still_answers_a_repeated_request(supplying):
    with Model(supplying, extra="response_cache { enable: true }") as model:
        for level in (1, 3):
            model.send(priority=level).result(30)
    assert [each.parameters[LEVEL_PARAMETER] for (each,) in model.lists()] == [1]
