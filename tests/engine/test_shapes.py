"""Models as people write them: other numbers of rows, their own shapes, a client's padding."""

import numpy as np
import pytest
from harness import failed, ramp, same

from tritonbatch.testing import Request

NUMPY = "options = tb.Options(arrays='numpy', %s)"
WORDS = """
options = tb.Options(arrays="numpy", plan="single", max_rows=4, max_fan_out=12, %s)
inputs = {"text": tb.Input(decode=tb.decode.text()), "word": tb.Input(lengths="n")}
def fan_out(self, row):
    row.context[0]["words"] = len(row["text"].split())
    return {"word": [list(word.encode()) for word in row["text"].split()]}
def predict(self, batch):
    note(batch)
    assert not (batch["word"] == ord("!")).any()
    return {"lengths": batch["n"]}
"""
FAN_IN = """
def fan_in(self, results):
    assert all(each["words"] for each in results.context)
    assert len(results.inputs["text"]) == len(results.rows)
    return {"lengths": [results["lengths"][part].astype(int) for part in results.rows]}
"""


@pytest.mark.parametrize("options", ["", "scheduler='preemptive'"])
def test_rows_fan_out_are_planned_like_any_and_come_back_in_order(deploy, options):
    model = deploy("text BYTES [1]", "lengths INT32 [-1]", WORDS % options + FAN_IN)
    texts = [["ccccc a bbb dddddd ee", "", "zz y"], [""], ["a ! b"], ["q"], ["a " * 7] * 2]
    many, none, broken, one, too_many = model.execute([{"text": each} for each in texts])
    same(many["lengths"], [[5, 1, 3, 6, 2], [0] * 5, [2, 1, 0, 0, 0]])
    same(none["lengths"], np.zeros((1, 0)))
    same(one["lengths"], [[1]])
    failed(broken, "INTERNAL", "AssertionError")
    failed(too_many, "INVALID_ARG", "14 rows", "max_fan_out=12")
    assert max(call["word"][0] for call in model.calls()) <= 4


def test_without_fan_in_the_reply_has_the_rows_that_were_made(deploy):
    model = deploy("text BYTES [1]", "lengths INT32 [1]", WORDS % "")
    three, none = model.execute([{"text": "a bbb cc"}, {"text": " "}])
    same(three["lengths"], [[1], [3], [2]])
    same(none["lengths"], np.zeros((0, 1)))


@pytest.mark.parametrize("made", ["None", "{'x': 3}", "{'x': [1], 'y': [1, 2]}"])
def test_a_fan_out_that_returns_something_else_fails_its_request(local, made):
    body = f"""
    def fan_out(self, row): return {made} if row["x"] < 0 else {{"x": [row["x"]]}}
    def predict(self, batch): return {{"y": batch["x"]}}
    """
    bad, good = local("x FP32 [1]", "y FP32 [1]", body).execute([{"x": [-1]}, {"x": [2]}])
    failed(bad, "INTERNAL", "fan_out returned")
    same(good["y"], [[2]])


def test_flat_outputs_have_no_row_axis_and_no_filler(deploy):
    body = f"""
    {NUMPY % "max_rows=2"}
    inputs = {{"x": tb.Input(mask="m", lengths="n")}}
    outputs = {{
        "crops": tb.Output(counts="n", flat=True), "listed": tb.Output(flat=True),
        "cut": tb.Output(like="x", flat=True), "bare": tb.Output(flat=True),
        "other": tb.Output(dims=(2, 1)),
    }}
    def predict(self, batch):
        x, n = batch["x"], batch["n"]
        pairs = np.stack([x, -x], -1)
        return {{
            "crops": pairs[batch["m"]], "n": n, "cut": x, "bare": np.stack([n, n], 1),
            "listed": [row[:count].tolist() for row, count in zip(pairs, n)],
            "other": np.stack([n, n], 1)[..., None],
        }}
    """
    outputs = "crops FP32 [2]; listed FP32 [2]; cut FP32 [-1]; bare INT32 [2]; other INT32 [7]"
    sent = [ramp(1, 3), ramp(3, 2, start=10), ramp(1, 0)]
    results = deploy("x FP32 [-1]", outputs, body).execute([{"x": x} for x in sent])
    for result, x in zip(results, sent, strict=True):
        for name in ("crops", "listed"):
            same(result[name], np.stack([x, -x], -1).reshape(-1, 2))
        same(result["cut"], x.ravel())
        same(result["bare"], [x.shape[1]] * 2 * len(x))
        same(result["other"], np.full((len(x), 2, 1), x.shape[1]))


def test_an_undeclared_reply_of_another_shape_is_told_what_to_declare(local):
    (result,) = local(
        "x FP32 [3]", "y FP32 [2]", "def predict(s, b): return {'y': b['x']}"
    ).execute([{"x": [1] * 3}])
    failed(result, "INTERNAL", "tb.Output(dims=...)", "tb.Output(flat=True)")


JOINED = """
options = tb.Options(arrays="numpy", join=%r)
inputs, outputs = {"x": tb.Input()}, {"y": tb.Output(like="x")}
def execute(self, requests):
    super().execute(requests)
    self.taken = getattr(self, "taken", 0) + 1
    (HERE / f"taken{self.taken}").touch()
def predict(self, batch):
    note(batch)
    wait_for("taken%d" if batch["x"].min() > 99 else ".")
    return {"y": batch["x"] * 2}
"""


@pytest.mark.parametrize(("join", "dims"), [("stack", "[-1]"), ("rows", "[-1, -1]")])
def test_a_model_without_batching_is_batched_and_keeps_its_shapes(served, join, dims):
    tensors = (f"x FP32 {dims} allow_ragged_batch: false", f"y FP32 {dims}")
    model = served(*tensors, JOINED % (join, 21), max_batch_size=0, batching=None)
    rows = (lambda n: ()) if join == "stack" else (lambda n: (1 + n % 2,))
    sent = [np.full((*rows(0), 3), 100), *(ramp(*rows(n), 1 + n % 4) for n in range(20))]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        same(result["y"], x * 2)
    calls = model.calls()
    assert len(calls) < 15
    assert {len(call["x"]) for call in calls} == {2}


def test_under_join_only_declared_inputs_are_padded(local):
    body = NUMPY % "join='stack'" + "\ndef predict(self, b): return {'y': b['x'].mean(1)}"
    model = local("x FP32 [-1] allow_ragged_batch: false", "y FP32 [1]", body, max_batch_size=0)
    results = model.execute([{"x": [1] * (1 + n % 3)} for n in range(40)])
    assert [result["y"].tolist() for result in results] == [[1]] * 40


TRIMMED = """
options = tb.Options(arrays="numpy", plan="single")
inputs = {name: tb.Input(trim="mask", side=%r, bounds=(0, 99)) for name in ("ids", "types")}
outputs = {"y": tb.Output(like="ids", pad=-1)}
def predict(self, batch):
    note(batch, dtype=str(batch["mask"].dtype))
    return {"y": (batch["ids"] + batch["types"]) * batch["mask"], "n": batch["mask"].sum(1)}
"""


@pytest.mark.parametrize(("side", "size"), [("right", -1), ("left", 8)])
def test_a_client_s_padding_goes_and_its_shapes_stay(deploy, side, size):
    tensors = "; ".join(f"{name} INT32 [{size}]" for name in ("ids", "types", "mask"))
    model = deploy(tensors, f"y INT32 [{size}]; n INT32 [1]", TRIMMED % side)
    flip = (lambda rows: np.array(rows)[:, ::-1]) if side == "left" else np.array
    masks = [[[1, 0, 1, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]], [[0] * 8], [[1, 1] + [0] * 6]]
    ids = [5, 6, 7] + [-100] * 5  # Bounds hold for the real part only.
    requests = [
        {"ids": flip([ids] * len(mask)), "types": flip(mask), "mask": flip(mask)} for mask in masks
    ]
    holes, empty, short = model.execute(requests)
    same(holes["y"], flip([[6, 0, 8] + [-1] * 5, [6] + [-1] * 7]))
    same(holes["n"], [[2], [1]])
    same(empty["y"], flip([[0] + [-1] * 7]))
    same(short["y"], flip([[6, 7] + [-1] * 6]))
    assert model.calls() == [{"ids": [4, 3], "types": [4, 3], "mask": [4, 3], "dtype": "int32"}]


def test_lengths_trim_too_and_may_not_exceed_the_data(deploy):
    body = f"""
    {NUMPY % ""}
    inputs = {{"audio": tb.Input(trim="n", min_length=1, max_length=4)}}
    def predict(self, batch): return note(batch) or {{"y": batch["audio"].sum((1, 2))}}
    """
    model = deploy("audio FP32 [-1, 2]; n INT64 [1]", "y FP32 [1]", body)
    requests = [{"audio": np.ones((1, 5, 2)), "n": [n]} for n in (9, 2, -1, 0, 5, 3)]
    beyond, two, negative, empty, long, three = model.execute(requests)
    failed(beyond, "INVALID_ARG", "'n' holds 9", "'audio'", "[1, 5, 2]")
    failed(negative, "INVALID_ARG", "'n' holds -1")
    failed(empty, "INVALID_ARG", "'audio' has length 0, expected at least 1")
    failed(long, "INVALID_ARG", "'audio' has length 5, expected at most 4")
    assert (two["y"].item(), three["y"].item()) == (4, 6)
    assert model.calls() == [{"audio": [2, 3, 2], "n": [2, 1]}]
    failed(model.execute(requests[:1])[0], "INVALID_ARG", "'n' holds 9")


def test_a_mask_of_two_axes_trims_an_image_and_must_fit_it(local):
    body = """
    inputs, outputs = {"x": tb.Input(trim="m")}, {"y": tb.Output(like="x")}
    def predict(self, batch): return note(batch) or {"y": batch["x"]}
    """
    model = local("x FP32 [3, -1, -1]; m BOOL [-1, -1]", "y FP32 [3, -1, -1]", body)
    mask = np.pad(np.ones((1, 2, 3), bool), ((0, 0), (0, 2), (0, 2)))
    good, bad = model.execute([{"x": ramp(1, 3, 4, n), "m": mask} for n in (5, 6)])
    same(good["y"], ramp(1, 3, 4, 5) * mask)
    failed(bad, "INVALID_ARG", "'x' has shape [1, 3, 4, 6]", "'m'")
    assert model.calls() == [{"x": [1, 3, 2, 3], "m": [1, 2, 3]}]


@pytest.mark.parametrize("hook", ["", "def preprocess(self, rows): return rows"])
def test_ragged_false_and_group_by_an_input_keep_rows_apart(local, hook):
    body = """
    inputs, options = {"x": tb.Input(ragged=False)}, tb.Options(group_by=("k",))
    def predict(self, batch):
        assert (batch["k"] == batch.parameters["k"]).all()
        return note(batch) or {"y": batch["x"].mean(1) * batch.parameters["k"]}
    """
    model = local("x FP32 [-1]; k INT32 [1]", "y FP32 [1]", body + hook)
    requests = [
        {"x": np.ones((3, 2)), "k": [2, 3, 2]},
        {"x": [1] * 4, "k": [2]},
        {"x": [1, 1], "k": [3]},
    ]
    assert [each["y"].ravel().tolist() for each in model.execute(requests)] == [[2, 3, 2], [2], [3]]
    assert sorted(call["x"] for call in model.calls()) == [[1, 4], [2, 2], [2, 2]]


def test_an_empty_prompt_is_refused_alone_and_in_a_batch(local):
    body = """
    letters = lambda items: [np.frombuffer(each, np.uint8) for each in items]
    inputs = {"x": tb.Input(decode=letters, min_length=1)}
    def predict(self, batch): return {"y": batch["x"][:, 0]}
    """
    model = local("x BYTES [1]", "y UINT8 [1]", body)
    for result in (model.execute([{"x": ""}])[0], model.execute([{"x": ""}, {"x": "a"}])[0]):
        failed(result, "INVALID_ARG", "'x' has length 0, expected at least 1")


@pytest.mark.parametrize(
    ("inputs", "declared", "more", "words"),
    [
        (
            "x INT8 [-1]; m INT8 [-1]",
            "inputs = {'x': tb.Input(mask='m')}",
            {},
            r'tb.Input\(trim="m"',
        ),
        ("x INT8 [-1]", "inputs = {'x': tb.Input(trim='m')}", {}, "among the config's"),
        ("x INT8 [-1]; m FP32 [3]", "inputs = {'x': tb.Input(trim='m')}", {}, "expected a mask"),
        (
            "x INT8 [-1]; t INT8 [-1]; m INT8 [1]",
            "inputs = {'x': tb.Input(trim='m')}",
            {},
            "'t' may line up",
        ),
        ("x INT8 [2]", "inputs = {'x': tb.Input(min_length=1)}", {}, "needs a variable axis"),
        ("x INT8 [2]", "options = tb.Options(group_by='x')", {}, "one value in each row"),
        ("x INT8 [2]", "options = tb.Options(join='rows')", {}, "Remove join="),
        ("x INT8 [2]", "def fan_out(self, row): pass", {"max_batch_size": 0}, 'join="stack"'),
    ],
)
def test_what_is_left_open_is_refused_with_the_fix(local, inputs, declared, more, words):
    with pytest.raises(ValueError, match=words):
        local(inputs, "y FP32 [1]", f"{declared}\ndef predict(self, batch): pass", **more)


def test_async_hooks_are_awaited_on_one_loop(deploy):
    body = """
    async def load(self):
        import asyncio
        self.asyncio, self.loop = asyncio, asyncio.get_running_loop()
    async def check(self, request): assert self.asyncio.get_running_loop() is self.loop
    async def preprocess(self, rows): return await self.asyncio.sleep(0, rows)
    async def predict(self, batch):
        assert self.asyncio.get_running_loop() is self.loop and torch.is_inference_mode_enabled()
        await self.asyncio.sleep(0.001)
        assert (batch["x"] != 13).all()
        return {"y": batch["x"] * 2}
    """
    good, bad = deploy("x FP32 [1]", "y FP32 [1]", body).execute([{"x": [2]}, {"x": [13]}])
    same(good["y"], [[4]])
    failed(bad, "INTERNAL", "AssertionError")


def test_predict_can_take_a_gradient(local):
    body = """
    def load(self): self.weight = torch.nn.Parameter(torch.tensor(3.0))
    def predict(self, batch):
        with torch.inference_mode(False), torch.enable_grad():
            x = batch["x"].requires_grad_()
            return {"y": torch.autograd.grad((self.weight * x * x).sum(), x)[0]}
    """
    results = local("x FP32 [1]", "y FP32 [1]", body).execute([{"x": [1]}, {"x": [2]}])
    assert [each["y"].item() for each in results] == [6, 12]


def test_a_config_with_no_outputs_gets_an_empty_reply(deploy):
    model = deploy("x FP32 [1]", "", NUMPY % "" + "\ndef predict(self, batch): note(batch)")
    assert model.execute([{"x": [1]}, Request({"x": [2]})]) == [{}, {}]
    assert model.calls() == [{"x": [2, 1]}]


def test_under_join_a_limit_alone_does_not_switch_padding_on(local):
    body = NUMPY % "join='stack'" + "\ninputs = {'x': tb.Input(min_length=1)}"
    body += "\ndef predict(self, b): return {'y': b['x'].mean(1)}"
    model = local("x FP32 [-1] allow_ragged_batch: false", "y FP32 [1]", body, max_batch_size=0)
    results = model.execute([{"x": [2] * length} for length in (2, 4, 1, 3) * 4])
    assert {each["y"].item() for each in results} == {2}


def test_fan_out_keeps_the_client_s_limits_groups_what_it_makes_and_replies_flat(local):
    body = """
    options = tb.Options(arrays="numpy", group_by=("kind",))
    inputs = {"items": tb.Input(max_length=3, bounds=(0, 99))}
    outputs = {"scores": tb.Output(flat=True)}
    def fan_out(self, row):
        return {"item": row["items"], "kind": row["items"] % 2}
    def predict(self, batch):
        return {"score": batch["item"] + 100 * batch["kind"][0]}
    def fan_in(self, results):
        return {"scores": results["score"]}
    """
    model = local("items INT64 [-1]", "scores INT64 [-1]", body)
    mixed, even, long, large = model.execute(
        [{"items": items} for items in ([1, 2, 3], [4], [1, 2, 3, 4], [100])]
    )
    same(mixed["scores"], [101, 2, 103])
    same(even["scores"], [4])
    failed(long, "INVALID_ARG", "'items'", "3")
    failed(large, "INVALID_ARG", "'items'", "100")
    misspelt = local(
        "items INT64 [-1]", "scores INT64 [-1]", body.replace('"items": t', '"itme": t')
    )
    failed(misspelt.execute([{"items": [1]}])[0], "INTERNAL", "'itme' is declared")


def test_the_client_sends_several_files_and_rejoins_replies_of_declared_dims(local):
    body = """
    options = tb.Options(arrays="numpy")
    inputs = {"file": tb.Input(lengths="n")}
    outputs = {"y": tb.Output(lengths="n", dims=(-1, 2))}
    def predict(self, batch):
        return {"y": np.stack([batch["file"]] * 2, 2), "n": batch["n"]}
    """
    model = local("file UINT8 [-1]", "y UINT8 [2]", body)
    rows = model.infer({"file": [b"a", b"bc"]})["y"]
    assert [row.tolist() for row in rows] == [[[97, 97]], [[98, 98], [99, 99]]]


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_mask_comes_in_its_declared_type(local, arrays):
    body = f"""
    options = tb.Options(arrays="{arrays}", plan="single")
    inputs = {{"x": tb.Input(mask="m", mask_dtype="int64")}}
    outputs = {{"y": tb.Output(like="x")}}
    def predict(self, batch):
        name = str(batch["m"].dtype).removeprefix("torch.")
        note({{}}, type=name, mask=sorted(batch["m"].tolist()))
        return {{"y": batch["m"] + batch["m"]}}
    """
    model = local("x FP32 [-1]", "y INT64 [-1]", body)
    short, _ = model.execute([{"x": [5]}, {"x": [5, 6]}])
    same(short["y"], [[2]])
    assert model.calls() == [{"type": "int64", "mask": [[1, 0], [1, 1]]}]
    with pytest.raises(Exception, match="mask_dtype= goes with mask="):
        local("x FP32 [-1]", "y INT64 [-1]", body.replace('mask="m", ', ""))
