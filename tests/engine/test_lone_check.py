"""The library finds by itself that answers depend on the batch, and spares a sound model."""

import numpy as np
import pytest
from harness import until

from tritonbatch.testing import Request

# Unlike `note`, this also counts the calls that check an answer.
MODEL = """
inputs = {{"x": tb.Input(mask="mask")}}
options = tb.Options(plan="single", {options})
shapes = []

def predict(self, batch):
    x, mask = batch["x"], batch["mask"]
    self.shapes.append(tuple(x.shape))
    note(batch)
    return {{"y": {expression}}}
"""
LENGTHS = [9, 3, 30, 9, 17, 3]


def load(deploy, expression, output="y FP32 [1]", options="", **more):
    body = MODEL.format(expression=expression, options=options)
    return deploy("x FP32 [-1]", output, body, fresh=True, **more)


def requests_of(lengths, seed=0, shift=0.0):
    random = np.random.default_rng(seed)
    return [{"x": random.normal(shift, 1, (1, n)).astype(np.float32)} for n in lengths]


def assert_as_alone(model, requests):
    """Returns the shapes of the calls that gave the answers."""
    alone = [model.infer(each)["y"] for each in requests]
    model.calls()
    for answer, expected in zip(model.execute(requests), alone, strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(answer["y"], expected, rtol=1e-5, atol=1e-6)
        else:
            assert answer["y"].tolist() == expected.tolist()
    return sorted(call["x"] for call in model.calls())


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_a_mean_that_ignores_its_mask_gets_rows_of_equal_shape(deploy, scheduler):
    model = load(deploy, "x.mean(1)", options=f"scheduler='{scheduler}'")
    assert_as_alone(model, requests_of(LENGTHS))
    calls = assert_as_alone(model, requests_of(LENGTHS, seed=1))
    assert scheduler == "preemptive" or calls == [[1, 17], [1, 30], [2, 3], [2, 9]]
    assert "ignores the mask 'mask'. From now on only rows of equal shape" in model.log()


def test_a_softmax_over_the_batch_keeps_each_request_whole_and_apart(deploy):
    scores = "np.exp(np.asarray(x * mask).sum(1) / 9)"
    model = load(deploy, f"{scores} / {scores}.sum()")
    requests = [*requests_of(LENGTHS), {"x": [[1, 2], [3, 5], [0, 1]]}]
    assert_as_alone(model, requests)
    assert assert_as_alone(model, requests) == sorted([*([1, n] for n in LENGTHS), [3, 2]])
    assert "over axis 0. From now on each request has calls of its own" in model.log()


def test_a_metric_says_so(served):
    model = load(served, "x.mean(1)")
    model.execute(requests_of(LENGTHS))

    def values(name):
        found = (each for each in model.metrics() if each.name == f"tritonbatch_{name}")
        return {each.labels.get("to"): each.value for each in found}

    until(lambda: values("narrowed_batching") == {"equal_shapes": 1, "one_request": 0})
    assert values("reruns_total")[None] > 0


@pytest.mark.parametrize(
    ("expression", "output"),
    [
        ("(x * mask).sum(1) / x.shape[1]", "y FP32 [1]"),
        ("x.sum(1) - x.sum(1).mean()", "y FP32 [1]"),
        ("x.sum(1) + 1e-2 * x.sum(1).mean()", "y FP32 [1]"),
        ("x.sum(1) * (1 + 1e-3 * len(x))", "y FP32 [1]"),
        ("x.sum(1).cumsum(0)", "y FP32 [1]"),
        ("x[:, -1]", "y FP32 [1]"),
        ("x[:1, 0].expand(len(x))", "y FP32 [1]"),
        ("torch.stack([x.mean(1), x[:, 0] * 0 + 0.2], 1).argmax(1)", "y INT64 [1]"),
        ("x.mean(1) > 0.2", "y BOOL [1]"),
        ("(x < 9).sum(1)", "y INT64 [1]"),
        ("[f'mean {each}' for each in x.mean(1).tolist()]", "y BYTES [1]"),
        ("x.bfloat16().mean(1).float()", "y FP32 [1]"),
    ],
)
def test_no_wrong_answer_leaves(local, expression, output):
    model = load(local, expression, output)
    for seed in range(4):
        assert_as_alone(model, requests_of(LENGTHS, seed))


def test_a_label_of_a_numpy_model_is_doubted_until_it_differs_again(local):
    model = load(local, "(x.mean(1) > 0.5).astype(int)", "y INT64 [1]", arrays="numpy")
    for seed in range(8):
        assert_as_alone(model, requests_of(LENGTHS, seed, shift=2))
    assert "only rows of equal shape" in model.log()


@pytest.mark.parametrize(
    ("expression", "harmless", "harmful"),
    [
        ("x.mean(1)", requests_of([5] * 6), requests_of(LENGTHS)),
        ("x.amax(1)", requests_of(LENGTHS, shift=9), requests_of(LENGTHS, shift=-9)),
        ("x.sum(1) / max(x.shape[1], 12)", requests_of([12, 11, 11]), requests_of([3, 30, 3])),
        ("x.sum(1) + (len(x) > 8)", requests_of([4, 4]), requests_of([4] * 20)),
    ],
)
def test_calls_in_which_padding_changed_nothing_are_no_proof(local, expression, harmless, harmful):
    model = load(local, expression)
    for _ in range(100):
        model.execute(harmless)
    assert "From now on" not in model.log()
    assert_as_alone(model, harmful)


TIE = "torch.stack([x.sum(1), x.sum(1) + 1e-6 * (len(x) - 1.5)], 1)"
SOUND = {
    "rounding": ("x.sum(1) * (1 + 1e-6 * len(x))", "y FP32 [1]"),
    "bf16": ("x.sum(1).bfloat16().float() * (1 + 2**-7 * (len(x) > 1))", "y FP32 [1]"),
    "near tie": (f"{TIE}.argmax(1)", "y INT64 [1]"),
    "noise": ("x.sum(1, keepdim=True) + torch.randn(len(x), 32)", "y FP32 [32]"),
    "draw": ("torch.multinomial(torch.ones(len(x), 1000), 1)", "y INT64 [1]"),
    "nan": ("x.sum(1) * torch.nan", "y FP32 [1]"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_keeps_its_batching_for_at_most_two_lone_runs(local, name):
    model = load(local, *SOUND[name])
    for seed in range(30):
        model.model.shapes.clear()
        model.execute(requests_of(LENGTHS, seed))
        first, *reruns = model.model.shapes
        assert (first, len(reruns) <= 2, {rows for rows, _ in reruns} <= {1}) == ((6, 30), 1, 1)
        assert seed or reruns == [(1, 3)] * len(reruns) != []


@pytest.mark.parametrize(
    ("expression", "output"),
    [
        ("(x * mask).sum(1) + 9 + 0.02 * np.sin(1e4 * x[:, 0] * len(x))", "y FP32 [1]"),  # FP16.
        ("np.random.default_rng(len(self.shapes)).integers(2, size=len(x))", "y INT64 [1]"),
        ("x.sum(1) + np.random.default_rng(len(self.shapes)).normal(size=len(x))", "y FP32 [1]"),
        ("np.stack([x.sum(1), np.sort(x).sum(1)], 1).argmax(1)", "y INT64 [1]"),  # A tie.
    ],
)
def test_so_does_one_whose_arithmetic_cannot_be_watched(local, expression, output):
    model = load(local, expression, output, arrays="numpy")
    for seed in range(60):
        model.execute(requests_of([19, 13, 60, 19], seed))
    assert model.calls()[-1]["x"] == [4, 60]
    assert "From now on" not in model.log()


def test_a_model_that_samples_is_still_held_to_its_own_noise(local):
    model = load(local, "x.mean(1, keepdim=True) + 1e-3 * torch.randn(len(x), 32)", "y FP32 [32]")
    requests = requests_of(LENGTHS, shift=3)
    for answer, request in zip(model.execute(requests), requests, strict=True):
        np.testing.assert_allclose(answer["y"], request["x"].mean(), atol=0.01)


def test_checks_grow_ever_rarer(local):
    model, requests = load(local, "(x * mask).sum(1)"), requests_of(LENGTHS)
    reruns = []
    for _ in range(3):
        model.model.shapes.clear()
        for _ in range(300):
            model.execute(requests)
        reruns.append(len(model.model.shapes) - 300)
    assert 20 > reruns[0] > reruns[1] >= reruns[2] > 0


def test_a_model_with_side_effects_is_never_run_again(local):
    model = load(local, "x.mean(1)", options="max_retries=0")
    model.execute(requests_of(LENGTHS))
    assert model.model.shapes == [(6, 30)]


def test_a_request_that_fails_alone_fails_in_a_batch_too(local):
    model = load(local, "x[:, 4]")
    answers = model.execute(requests_of([9, 3, 30]))
    assert [getattr(each, "code", "OK") for each in answers] == ["OK", "INTERNAL", "OK"]
    assert "From now on" not in model.log()


def test_less_urgent_rows_do_not_fill_up_a_narrowed_call(local):
    levels = "priority_levels: 2 default_priority_level: 2"
    model = load(local, "x.mean(1)", batching=levels)
    for seed in range(20):
        sent = requests_of(LENGTHS, seed)
        assert_as_alone(model, [Request(each, priority=1 + n % 2) for n, each in enumerate(sent)])


def test_state_that_padding_spoils_is_found_before_it_is_kept(local):
    body = """
    state = {"mean": tb.State(dims=(1,), dtype="FP32"), "steps": tb.State(dims=(1,), dtype="INT64")}
    options = tb.Options(until="done")

    def predict(self, batch):
        new = {"mean": batch["mean"] + batch["x"].mean(1)[:, None], "steps": batch["steps"] + 1}
        return {"y": batch["mean"], "done": batch["steps"] > 20, **new}
    """
    assert_as_alone(local("x FP32 [-1]", "y FP32 [1]", body), requests_of(LENGTHS))


def test_a_preprocess_that_pads_gets_one_request_at_a_time(local):
    body = """
    inputs = {"z": tb.Input(mask="mask")}
    options = tb.Options(plan="single")

    def preprocess(self, rows):
        longest = max(map(len, rows["x"]))
        return {"z": [np.pad(each, (0, longest - len(each))) for each in rows["x"]]}

    def predict(self, batch):
        note({"x": batch["z"]})
        return {"y": batch["z"].sum(1) / batch["mask"].sum(1)}
    """
    model = local("x FP32 [-1]", "y FP32 [1]", body)
    assert assert_as_alone(model, requests_of(LENGTHS)) == [[6, 30]]
    assert "preprocess makes other rows of a request in a batch than alone" in model.log()
