"""One plain tritonclient gets the same replies from a loop model and from its port."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
from harness import GATHER
from PIL import Image
from tritonclient.utils import np_to_triton_dtype

HERE = Path(__file__).parent


def floats(random, *shape):
    return random.random(shape, np.float32)


def crops(random, n):
    shapes = {"scores": (n, 3, 1), "geometry": (n, 3, 5), "image": (4 * n, 12, 3)}
    return [{name: floats(random, 1, *shape) for name, shape in shapes.items()}]


def normalise(random, n):
    file = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (60 * n, 90, 3), np.uint8)).save(file, "PNG")
    return [{"INPUT_0": np.frombuffer(file.getvalue(), np.uint8)[None]}]


def boxes(random, n):
    return [{"INPUT_0": floats(random, 1, 7, 20) * (n > 1)}]


def scorer(random, n):
    return [{"encoder_out": floats(random, 1, n + 5, 8), "encoder_out_lens": np.array([[n + 1]])}]


def question(random, n):
    context = " ".join("é" * size for size in random.integers(1, 9, n + 2))
    texts = {"QUESTION": ["?" * n, "unused"][: 1 + n % 2], "CONTEXT": [context]}
    return [{name: np.array(each, object) for name, each in texts.items()}]


def complete(random, n):
    numbers = {"input_lengths": n, "request_output_len": 8 - n, "runtime_top_k": n}
    request = {name: np.full((1, 1), value, np.int32) for name, value in numbers.items()}
    if n % 2:
        del request["runtime_top_k"]
    return [request | {"input_ids": random.integers(0, 97, (1, n + 2), np.int32)}]


def features(random, n):
    lengths = [32] * (n % 3) + [5 * n]
    return [
        {"wav": floats(random, 1, 32), "wav_lens": np.full((1, 1), length, np.int32)}
        for length in lengths
    ]


def converse(triton, model, number, requests):
    """Sends one caller's requests in turn. If the model keeps state, they are one sequence."""
    replies = []
    for at, request in enumerate(requests):
        inputs = [
            tritonclient.grpc.InferInput(
                name, array.shape, np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in request.items()
        ]
        place = {
            "sequence_id": number,
            "sequence_start": at == 0,
            "sequence_end": at == len(requests) - 1,
        }
        result = triton.control.infer(model, inputs, **(place if "wav" in request else {}))
        names = [output.name for output in result.get_response().outputs]
        replies.append({name: result.as_numpy(name) for name in names})
    return replies


@pytest.mark.parametrize("client", [crops, normalise, boxes, scorer, question, complete, features])
def test_a_port_gives_the_replies_of_the_loop(triton, client):
    folder, numbers = HERE / client.__name__, range(1, 7)
    callers = [client(np.random.default_rng(number), number) for number in numbers]
    config = (folder / "config.pbtxt").read_text()
    for block in ("dynamic_batching {", "oldest {"):
        config = config.replace(block, f"{block} {GATHER}")
    replies = []
    for form in ("loop", "batched"):
        name = f"{folder.name}_{form}"
        version = triton.server.repository / name / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(config)
        shutil.copy(folder / f"{form}.py", version / "model.py")
        shutil.copy(HERE / "per_request.py", version)
        triton.control.load_model(name)
        with ThreadPoolExecutor(6) as pool:
            found = pool.map(converse, [triton] * 6, [name] * 6, numbers, callers)
            replies.append([reply for conversation in found for reply in conversation])
        triton.control.unload_model(name)
    for expected, found in zip(*replies, strict=True):
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert (name, found[name].shape, found[name].dtype) == (name, value.shape, value.dtype)
            if value.dtype == object:
                assert found[name].tolist() == value.tolist()
            else:
                # Two libraries' resizing may differ by one grey level.
                tolerance = 0.02 if client is normalise else 1e-6
                np.testing.assert_allclose(found[name], value, atol=tolerance)
