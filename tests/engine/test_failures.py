import numpy as np
import pytest
from harness import failed, ramp, same, until

FUSSY = """
inputs = {"x": tb.Input(bounds=(0, 999))}
outputs = {"y": tb.Output(like="x")}
options = tb.Options(plan="single", %s)
def predict(self, batch):
    note(batch)
    x = batch["x"] + 0
    batch["x"][:] = 0  # a retry must not see this
    if (x == 13).any():
        raise ValueError(f"{__file__} saw {x.tolist()}")
    if (x == 14).any():
        raise tb.RequestError(f"not welcome: {x.tolist()}")
    if (x == 15).any():
        raise SystemExit(3)
    if (x == 16).any():
        raise RuntimeError("CUDA error: device-side assert triggered")
    if (x == 17).any():
        raise MemoryError
    return {"y": x}
"""


def fussy(deploy, options="", **more):
    return deploy("x INT64 [-1]", "y INT64 [-1]", FUSSY % options, **more)


def send(model, *values):
    return model.execute([{"x": [[value]]} for value in values])


def test_a_bad_request_fails_alone_and_the_rest_share_a_call(deploy):
    model = fussy(deploy)
    first, bad, last = send(model, 999, 1000, 0)
    failed(bad, "INVALID_ARG", "input 'x' holds 1000, expected values from 0 to 999")
    same(first["y"], [[999]])
    same(last["y"], [[0]])
    assert model.calls() == [{"x": [2, 1]}]


def test_halving_finds_each_culprit_and_tells_it_nothing_of_others(deploy):
    model = fussy(deploy)
    results = send(model, 701, 13, 702, 14, 703, 704, 15, 705)
    assert [r["y"].item() for r in results if isinstance(r, dict)] == [701, 702, 703, 704, 705]
    failed(results[1], "INTERNAL", "predict raised ValueError")
    assert "/" not in results[1].message
    assert "saw" not in results[1].message
    assert (results[3].code, results[3].message) == ("INVALID_ARG", "not welcome: [[14]]")
    failed(results[6], "INTERNAL", "SystemExit")
    mark = results[1].message.split("see ")[1].split(" in")[0]
    until(lambda: mark in model.log() and "model.py saw [[13]]" in model.log())
    for result in send(model, 13, 13, 13):
        failed(result, "INTERNAL")
    same(send(model, 5)[0]["y"], [[5]])


def test_an_error_s_text_arrives_whole_even_if_it_starts_with_a_code(deploy):
    body = """
    options = tb.Options(arrays="numpy")
    def predict(self, batch): raise tb.RequestError("INVALID_ARG: mine")
    """
    (refused,) = deploy("x INT64 [1]", "y INT64 [1]", body, batching="").execute([{"x": 1}])
    assert refused.message == "INVALID_ARG: mine"


def test_one_culprit_costs_two_calls_for_each_halving(local):
    model = fussy(local)
    assert sum(isinstance(result, dict) for result in send(model, 13, *[1] * 63)) == 63
    assert len(model.calls()) == 1 + 2 * 6


def test_retries_are_bounded(local):
    model = fussy(local, "max_retries=6")
    for result in send(model, *[13] * 64):
        failed(result, "INTERNAL")
    assert len(model.calls()) == 7


def test_retries_can_be_switched_off_in_the_config(local):
    model = fussy(local, extra='parameters { key: "max_retries" value { string_value: "0" } }')
    for result in send(model, 701, 14):
        failed(result, "INTERNAL", "on a batch")
        assert "not welcome" not in result.message
    assert len(model.calls()) == 1


def test_a_dead_cuda_context_is_fatal_and_not_retried(deploy):
    model = fussy(deploy)
    for result in send(model, 1, 16, 2):
        failed(result, "INTERNAL", "fatal", "CUDA")
    assert len(model.calls()) == 1


@pytest.mark.parametrize("has_cuda", [True, False])
def test_only_a_process_with_cuda_stays_dead(local, monkeypatch, has_cuda):
    monkeypatch.setattr("tritonbatch._tensors.device.uses_cuda", lambda: has_cuda)
    model = fussy(local)
    send(model, 16)
    assert isinstance(send(model, 1)[0], dict) == model.model.is_ready() == (not has_cuda)


def test_out_of_memory_is_halved_and_remembered(deploy):
    body = """
    def predict(self, batch):
        note(batch)
        if len(batch["x"]) > 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return {"y": batch["x"]}
    """
    model = deploy("x FP32 [2]", "y FP32 [2]", body, fresh=True)
    for expected in ([8, 4, 4], [4, 4]):
        sent = [ramp(7, 2), ramp(1, 2, start=50)]
        for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
            same(result["y"], x)
        assert [call["x"][0] for call in model.calls()] == expected


def test_one_row_that_exhausts_memory_does_not_shrink_later_calls(local):
    model = fussy(local)
    results = send(model, 1, 17, 2, 3)
    failed(results[1], "INTERNAL", "out of memory")
    assert [results[index]["y"].item() for index in (0, 2, 3)] == [1, 2, 3]
    model.calls()
    send(model, *range(8))
    assert model.calls() == [{"x": [8, 1]}]


def test_requests_that_are_too_large_together_run_apart(deploy):
    body = """
    def predict(self, batch):
        note(batch)
        return {"y": batch["x"].sum((1, 2))}
    """
    model = deploy("x UINT8 [-1, -1]", "y INT64 [1]", body)
    shapes = [[1, 1, 200000], [1, 200000, 1]]
    for result in model.execute([{"x": np.ones(shape, np.uint8)} for shape in shapes]):
        same(result["y"], [[200000]])
    assert sorted(call["x"] for call in model.calls()) == shapes


def test_a_row_that_is_too_large_alone_is_refused(local):
    model = fussy(local, "max_bytes=80")
    fits, large = model.execute([{"x": [[1] * 10]}, {"x": [[1] * 11]}])
    same(fits["y"], [[1] * 10])
    failed(large, "INVALID_ARG", "'x'", "[11]", "max_bytes=80")


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("{'y': torch.zeros(1, 2, 10).int()}", ["'y'", "[1, 2, 10]", "[2, 10]"]),
        ("'a bare string'", ["returned a str", "['y']"]),
        ("{'y': (x[0], x[1])}", ["'y' is a tuple of tensors"]),
        ("None", ["NoneType", "['y']"]),
        ("{'why': x}", ["'y' is missing", "['why']"]),
        ("{'y': 'ab'}", ["'y'", "of type str"]),
        ("{'y': x.float()}", ["'y' is FP32, expected INT32"]),
        ("{'y': x[:, :9]}", ["[2, 9]", "[2, 10]"]),
    ],
)
def test_a_wrong_output_is_an_error_and_is_not_retried(local, returned, words):
    body = f"def predict(self, batch):\n    note(batch)\n    x = batch['x']\n    return {returned}"
    model = local("x INT64 [10]", "y INT32 [10]", body)
    for result in model.execute([{"x": [range(10)]}] * 2):
        failed(result, "INTERNAL", *words)
    assert len(model.calls()) == 1


def test_a_value_that_does_not_fit_fails_its_own_request_only(local):
    body = """
    inputs = {"x": tb.Input(pad=-100)}
    outputs = {"y": tb.Output(like="x"), "cut": tb.Output(lengths="n")}
    def predict(self, batch):
        x = batch["x"]
        text = [None if first == 7 else np.str_("ok") for first in x[:, 0]]
        return {"y": x, "text": text, "cut": x, "n": torch.where(x[:, 0] == 8, 99, 1)}
    """
    model = local("x INT64 [-1]", "y UINT8 [-1]; text BYTES [1]; cut INT64 [-1]", body)
    good, wide, none, long = model.execute([{"x": [row]} for row in ([1], [2, 300], [7], [8])])
    assert {k: v.tolist() for k, v in good.items()} == {"y": [[1]], "text": [[b"ok"]], "cut": [[1]]}
    failed(wide, "INTERNAL", "'y'", "do not fit UINT8")
    failed(none, "INTERNAL", "'text'", "NoneType")
    failed(long, "INTERNAL", "'cut'", "beyond the end")


def test_inputs_that_share_a_mask_must_agree_in_length(local):
    body = """
    inputs = {"a": tb.Input(mask="m"), "b": tb.Input(mask="m")}
    def predict(self, batch):
        return {"y": (batch["a"] * batch["b"]).sum(1)}
    """
    model = local("a FP32 [-1]; b FP32 [-1]", "y FP32 [1]", body)
    good, bad = model.execute([{"a": [[1, 2, 3]], "b": [[1, 1, 1]]}, {"a": [[1, 2]], "b": [[1]]}])
    same(good["y"], [[6]])
    failed(bad, "INVALID_ARG", "'b' has shape [1, 1]", "'a'", "[1, 2]")


def test_a_bug_in_the_library_does_not_escape_execute(local, monkeypatch):
    model = fussy(local)
    monkeypatch.setattr("tritonbatch._schedule.planner.Planner.plan", lambda *_: 1 / 0)
    for result in send(model, 1, 2):
        failed(result, "INTERNAL", "a bug in tritonbatch")
    assert "ZeroDivisionError" in model.log()


def test_a_limit_on_memory_is_found_once_and_costs_no_answer(local):
    body = """
    options = tb.Options(max_retries=12)
    def predict(self, batch):
        note(batch)
        if len(batch["x"]) > 4:
            raise MemoryError
        return {"y": batch["x"]}
    """
    model = local("x INT64 [1]", "y INT64 [1]", body, max_batch_size=256)
    assert [result["y"].item() for result in send(model, *range(256))] == list(range(256))
    assert [call["x"][0] for call in model.calls()] == [256, 128, 64, 32, 16, 8] + [4] * 64


def test_halves_that_are_filled_to_the_same_size_teach_nothing_about_memory(local):
    body = """
    options = tb.Options(allowed_rows=[8, 32])
    failures = [MemoryError]
    def predict(self, batch):
        note(batch)
        if self.failures:
            raise self.failures.pop()
        return {"y": batch["x"]}
    """
    model = local("x INT64 [1]", "y INT64 [1]", body)
    send(model, 1, 2, 3)
    send(model, *range(32))
    assert [call["x"][0] for call in model.calls()] == [8, 8, 8, 32]


def test_the_rows_of_a_list_have_their_own_lengths_and_faults(local):
    body = """
    def predict(self, batch):
        counts = batch["x"][:, 0].tolist()
        boxes = [[[1, 2]] * n for n in counts]
        return {"boxes": boxes, "n": [{3: None, 4: 2**70}.get(n, n) for n in counts]}
    """
    model = local("x INT64 [1]", "boxes FP32 [-1, 2]; n INT64 [1]", body)
    none, two, missing, huge = send(model, 0, 2, 3, 4)
    for result in (none, *send(model, 0)):
        same(result["boxes"], np.zeros((1, 0, 2)))
    same(two["boxes"], [[[1, 2], [1, 2]]])
    failed(missing, "INTERNAL", "'n'")
    failed(huge, "INTERNAL", "'n'")


def test_a_negative_count_fails_its_own_request(local):
    body = """
    outputs = {"y": tb.Output(counts="n")}
    def predict(self, batch):
        counts = batch["x"][:, 0]
        return {"y": counts.repeat_interleave(counts.clamp(min=0)), "n": counts}
    """
    one, negative, two = send(local("x INT64 [1]", "y INT64 [-1]", body), 1, -1, 2)
    assert (one["y"].tolist(), two["y"].tolist()) == ([[1]], [[2, 2]])
    failed(negative, "INTERNAL", "'y'", "negative count")
