"""`tb.optimized` against the original. The races are fixed, so that each way is tested."""

import copy
import functools
import inspect
import logging
import pickle
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from small_networks import MASKS, assert_equals_alone, batch, build, fix_races, of_lengths
from torch import nn

import tritonbatch as tb
from tritonbatch._networks import comparing
from tritonbatch._networks.native import programs, projection
from tritonbatch._networks.native.panels import Format
from tritonbatch._networks.optimize import rebuilding
from tritonbatch._schedule.pauses import running

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def winner(monkeypatch):
    """By default the last and least plain way wins every race. `winner(first=True)` reverses it."""
    fix_races(monkeypatch)
    return functools.partial(fix_races, monkeypatch)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "tritonbatch")
    return lambda: "\n".join(each.getMessage() for each in caplog.records)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
        self.norms, self.relu = nn.ModuleList(nn.BatchNorm2d(32) for _ in range(2)), nn.ReLU(True)

    def forward(self, x):
        y = self.norms[1](self.second(self.relu(self.norms[0](self.first(x)))))
        y += x
        return self.relu(y)


def images_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 32, 8, 8), Block(), Block(), nn.Conv2d(32, 5, 1)).eval()
    for norm in (each for each in net.modules() if isinstance(each, nn.BatchNorm2d)):
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            tensor.uniform_(0.5, 1.5)
    return net


IMAGES = torch.randn(3, 3, 40, 56, generator=torch.Generator().manual_seed(0))
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "modernbert", "gpt2", "mistral", "mpnet"])
def test_text_equals_the_row_alone(kind, said, reasons):
    net = build(kind, "ForSequenceClassification")
    fast = tb.optimized(net)
    for inputs in (batch(MASKS["holes"]), batch(["111"]), of_lengths([150, 33, 2])):
        assert_equals_alone(net, fast, inputs)
    for _ in range(2):
        assert_equals_alone(net, fast, batch(), output_hidden_states=True)
    (line,) = (each for each in said().splitlines() if "tb.optimized" in each)
    assert ("no padding" in line, "own kernel" in line, "MiB" in line) == (True,) * 3
    assert ("2 native blocks" in line) == (kind != "mpnet")
    assert reasons() == []


def test_images(winner, said):
    net = images_net()
    found = tb.optimized(net)(IMAGES)
    close(found, net(IMAGES))
    assert found.is_contiguous()
    assert "Winograd's kernel for 2" in said() and "4 fused activations" in said()
    assert "its own kernel for 1" in said()
    close(tb.optimized(net)(IMAGES[0:0]), net(IMAGES[0:0]))


def test_sound_and_an_encoder_decoder(winner, said):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 3}
    net = build("whisper", "ForSpeechSeq2Seq", max_source_positions=20, **sizes)
    fast, sound = tb.optimized(net), torch.randn(2, 80, 40)
    assert torch.equal(*(each.generate(sound, max_new_tokens=5) for each in (fast, net)))
    net = build(
        "t5", "ForSeq2SeqLM", d_kv=8, d_ff=48, num_decoder_layers=2, decoder_start_token_id=1
    )
    fast = tb.optimized(net)
    assert torch.equal(*(each.generate(**batch(), max_new_tokens=5) for each in (fast, net)))
    assert said().count("matrix products") == 2 and "no padding outside attention" in said()


def test_the_real_races_on_a_real_network(said, reasons):
    net = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    assert_equals_alone(net, tb.optimized(net), of_lengths([70, 12, 1, 5], 20000))
    assert "BertModel runs with no padding" in said() and reasons() == []


def test_a_way_that_loses_its_race_is_not_kept(winner, said):
    winner(first=True)
    net = images_net()
    assert torch.equal(tb.optimized(net)(IMAGES), net(IMAGES))
    assert "Sequential runs as it is" in said()


def test_a_later_load_takes_the_remembered_winner_and_a_bad_cache_costs_only_a_race(
    winner, said, caplog, monkeypatch, tmp_path
):
    def wins(first):
        winner(first=first)
        monkeypatch.setenv("TRITONBATCH_CACHE", str(tmp_path / "cache"))
        caplog.clear()
        close(tb.optimized(net)(IMAGES), net(IMAGES))
        return "Winograd" in said()

    net = images_net()
    assert [wins(False), wins(True)] == [True, True]
    (file,) = (tmp_path / "cache").iterdir()
    for damage in (b"", b"\xff\xfe", b"OWN lowered"):
        file.write_bytes(damage)
        assert [wins(True), wins(False)] == [False, False]
    net = net[:-1]
    assert wins(False)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert [wins(True), wins(False)] == [False, True]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_weights_that_were_saved_in_bf16_are_kept_at_half_size_until_they_change(kind, winner):
    def sizes():
        operators = projection.projections_in(fast).values()
        formats = {each.panels().format for each in operators}
        return formats, sum(each.copied_bytes() for each in operators)

    with torch.inference_mode(False):
        net = build(kind).bfloat16().float()
    fast = tb.optimized(net)
    words, half_size = sizes()
    assert_equals_alone(net, fast, batch())
    net.load_state_dict({name: 1.003 * each for name, each in net.state_dict().items()})
    assert_equals_alone(net, fast, batch())
    assert (words, *sizes()) == ({Format.BF16}, {Format.FP32}, 2 * half_size)


@pytest.mark.parametrize("share", [1, 0.5, 0], ids=["alone", "half of a core", "coarse clock"])
def test_a_race_gives_each_way_its_best_time(monkeypatch, share):
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.thread_time, scale = lambda: share * clock.now, share or 1
    monkeypatch.setattr(comparing, "time", clock)

    def taking(*seconds):
        turns = iter(seconds)
        return lambda: setattr(clock, "now", clock.now + next(turns))

    ways = {"cold": taking(5, 1, 9), "steady": taking(2, 2, 2)}
    found = comparing.race(ways, torch.device("cpu"), 12 * scale)
    assert found == {"cold": scale, "steady": 2 * scale}


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_private_operator_that_fails_is_left_out(fault, winner, monkeypatch, said):
    real = torch.ops.mkldnn._reorder_convolution_weight
    broken = (lambda weight, *rest: real(weight * 1.01, *rest)) if fault == "wrong" else None
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_convolution_weight", broken)
    net = images_net()
    close(tb.optimized(net)(IMAGES), net(IMAGES))
    assert "runs with" in said() and "packed" not in said()


def test_a_kernel_that_is_wrong_on_this_processor_is_left_out(monkeypatch, said):
    monkeypatch.setattr(rebuilding, "check_products", programs.check_products.__wrapped__)
    monkeypatch.setattr(programs, "unpack", lambda panels: torch.zeros(panels[:1:-1]))
    net, halves = Unguessable().eval(), torch.randn(2, 5, 3)
    assert torch.equal(tb.optimized(net)(*halves), net(*halves))
    assert "runs as it is" in said()


class Viewer(nn.Module):
    def __init__(self, from_rows):
        super().__init__()
        self.body, self.from_rows, self.calls = images_net(), from_rows, 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        y = self.body(x)
        return y.view(len(y), -1) if len(y) >= self.from_rows else y


@pytest.mark.parametrize("from_rows", [1, 3])
def test_code_that_counts_on_the_usual_layout_and_keeps_notes(from_rows, winner, said):
    net = Viewer(from_rows)
    fast = tb.optimized(net)
    assert (net.calls, net.seen, net.training) == (0, 0, True)
    close(fast.eval()(IMAGES), net.eval()(IMAGES))
    assert "convolutions" in said()


class Branch(nn.Module):
    """Only `forward(x, y)` reaches the block, so the sample cannot show a fault in it."""

    def __init__(self, block):
        super().__init__()
        self.body, self.block = images_net()[:2], block

    def forward(self, x, y=None):
        x -= 0.5
        features = self.body(x) - 1
        return features if y is None else (self.block(features, y), features)


class Steps(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.a, self.b = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
        self.pixels, self.strided = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 7, 1, (2, 3), bias=False)
        self.relu, self.steps = nn.ReLU(inplace=True), steps

    def forward(self, x, y):
        return self.steps(self, x, y)


def adds_in_place(block, x, y):
    x += block.a(x)
    x *= y
    return block.relu(block.b(x))


@pytest.mark.parametrize("shape", [(32, 1, 1), (3, 32, 5, 7)])
@pytest.mark.parametrize(
    "steps",
    [
        lambda block, x, y: block.a(x) + block.b(block.relu(x)),
        lambda block, x, y: block.a(x) + y,
        lambda block, x, y: block.a(x[..., :1, :1]) + y,
        lambda block, x, y: block.relu(block.a(x)).view(3, -1),
        adds_in_place,
        lambda block, x, y: block.relu(block.pixels(x) + y),
        lambda block, x, y: nn.functional.gelu(block.strided(block.pixels(x) + x)),
    ],
)
def test_a_branch_that_the_sample_does_not_take(steps, shape, winner):
    net, y = Branch(Steps(steps)).eval(), torch.randn(shape)
    close(tb.optimized(net)(IMAGES.clone(), y), net(IMAGES.clone(), y))


def test_a_nan_stays_one(winner):
    net, images = images_net(), IMAGES.clone()
    images[1, 0, 0, 0] = torch.nan
    close(tb.optimized(net)(images), net(images), equal_nan=True)


class Levelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("level", torch.zeros(8))

    def forward(self, x):
        self.level = 0.9 * self.level + x.mean((0, 1))
        return nn.functional.dropout(self.layer(x - self.level), training=self.training)


def test_a_network_that_replaces_its_buffer_and_reads_its_own_mode(winner):
    net, x = Levelled(), torch.randn(2, 3, 8)
    twin, fast = copy.deepcopy(net).eval(), tb.optimized(net).eval()
    assert not net.level.any()
    close(fast(x), twin(x))


@pytest.mark.parametrize("wrap", [tb.optimized, tb.unpadded])
def test_eval_reaches_the_network_inside(wrap, winner):
    net = build("xglm", ffn_dim=48)
    assert_equals_alone(copy.deepcopy(net), wrap(net.train()).eval(), batch())


@pytest.mark.parametrize("wrap", [tb.optimized, tb.unpadded])
def test_a_network_that_replaces_its_layers_for_short_rows(wrap, winner, reasons):
    net, inputs = build("big_bird", block_size=8, num_random_blocks=1), of_lengths([128])
    expected = net(**inputs).last_hidden_state
    for each in (wrap(net), net):
        close(each(**inputs).last_hidden_state, expected)
    assert "replaces its own layers" in reasons()[0]


@pytest.mark.parametrize("kind", ["nystromformer", "xlnet", "fnet", "canine"])
def test_a_network_that_reads_its_padding_or_states_no_length(kind, winner):
    net = build(kind, d_head=8, d_inner=48)
    fast, inputs = tb.optimized(net), of_lengths([20, 9, 13])
    alone = net(inputs["input_ids"][1:2, :9]).last_hidden_state
    close(fast(**inputs).last_hidden_state[1:2, :9], alone)


class Unguessable(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 2))

    def forward(self, left, right):
        return self.mix(torch.cat([left, right], -1))


def test_a_network_whose_input_cannot_be_guessed(said):
    net, halves = Unguessable().eval(), torch.randn(2, 5, 3)
    close(tb.optimized(net)(*halves), net(*halves))
    assert "own kernel for 2" in said()


@pytest.mark.parametrize("kind", ["text", "images"])
def test_every_change_to_the_weights_is_followed(kind, winner):
    net = build("bert") if kind == "text" else images_net()
    fast = tb.optimized(net)

    def same_answers(dtype=torch.float32):
        if kind == "text":
            return assert_equals_alone(net, fast, batch())
        close(fast(IMAGES.to(dtype)), net(IMAGES.to(dtype)))

    assert fast.state_dict().keys() == net.state_dict().keys()
    for owner, assign in ((fast, False), (net, False), (fast, True)):
        owner.load_state_dict(
            {k: (v * 0.9).to(v) for k, v in net.state_dict().items()}, assign=assign
        )
        same_answers()
    for weight in net.parameters():
        weight.data *= 1.1
    same_answers()
    fast.to(torch.float64)
    same_answers(torch.float64)
    fast.float()
    same_answers()


def test_it_is_the_same_kind_of_network_and_the_original_is_unchanged(winner):
    net = build("gpt2", "ForCausalLM")
    before = [dict(vars(each)) for each in net.modules()]
    fast = tb.interruptible(tb.optimized(net))
    assert [vars(each) for each in net.modules()] == before
    assert (type(fast), fast.config) == (type(net), net.config)
    assert inspect.signature(fast.forward) == inspect.signature(net.forward)
    assert tb.unpadded(fast) is fast
    inputs = batch(MASKS["left"]) | {"max_new_tokens": 4}
    assert torch.equal(fast.generate(**inputs), net.generate(**inputs))
    for again in (tb.optimized(fast), tb.optimized(tb.unpadded(net))):
        assert_equals_alone(net, again, batch())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_copies_hooks_gradients_and_training(winner):
    net = images_net()
    fast = tb.optimized(net)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        close(other(IMAGES), net(IMAGES))
    with torch.enable_grad():
        close(*(torch.autograd.grad(each(IMAGES).sum(), net[0].weight) for each in (fast, net)))
    fast[1].norms[0].register_forward_hook(lambda _, args, out: out * 2)
    close(fast(IMAGES), net(IMAGES))
    close(fast.train()(IMAGES), net.train()(IMAGES), atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_records_the_steps_and_not_their_result(winner):
    net = images_net()
    traced = torch.jit.trace(tb.optimized(net), IMAGES[:1], check_trace=False)
    close(traced(IMAGES[1:2]), net(IMAGES[1:2]))


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_a_lower_precision_keeps_types_and_keeps_rows_apart(dtype, said):
    net = build("bert", initializer_range=0.05)
    fast, inputs = tb.optimized(net, dtype=dtype), batch()
    found, expected = fast(**inputs).pooler_output, net(**inputs).pooler_output
    assert found.dtype == net.dtype == torch.float32
    assert 1e-5 < (found - expected).abs().max() < 0.02
    inputs["input_ids"][1] = 50
    assert torch.equal(fast(**inputs).pooler_output[2:], found[2:])
    assert f"in {dtype};" in said()


@pytest.mark.parametrize("is_faster", [False, True])
def test_convolutions_use_bf16_only_where_that_is_faster(is_faster, winner):
    winner(first=not is_faster)
    net = images_net()
    found, expected = tb.optimized(net, dtype="bf16")(IMAGES), net(IMAGES)
    assert (found - expected).abs().max() < 0.03 * expected.abs().max()
    assert bool((found - expected).abs().max() > 1e-3) == is_faster


@pytest.mark.parametrize(("dtype", "cause"), [("fp16", "a CPU"), ("int8", "then its answers")])
def test_a_precision_that_is_slower_or_spoils_the_answers_is_not_used(dtype, cause, said):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    net[0].weight[0], net[0].bias[0], net[1].weight[:, 0] = 0, 0, 1e4
    close(tb.optimized(net, dtype=dtype)(torch.ones(2, 4)), net(torch.ones(2, 4)))
    assert f"does not use {dtype}, because {cause}" in said()


def test_bad_arguments(reasons):
    for arguments, words in (({"dtype": "int4"}, "'int4', expected"), ({"compile": "yes"}, "True")):
        with pytest.raises((TypeError, ValueError), match=words):
            tb.optimized(nn.Linear(1, 1), **arguments)
    with pytest.raises(TypeError, match="got a str"):
        tb.optimized("bert-base-uncased")
    compiled = torch.compile(nn.Linear(1, 1), backend="eager")
    assert tb.optimized(compiled) is compiled and "runs as it is" in reasons()[0]


@pytest.fixture
def graphs(monkeypatch):
    """Compiles with a backend that only counts: the graphs that were made, and their runs."""
    counts = types.SimpleNamespace(made=0, runs=0, fast_products=0)

    def backend(graph, _):
        def run(*args):
            counts.runs += 1
            return graph(*args)

        counts.made += 1
        counts.fast_products += graph.code.count("ops.tritonbatch")
        return run

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: real(*a, **k, backend=backend))
    yield counts
    torch._dynamo.reset()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["bert", "mpnet", "images"])
@pytest.mark.parametrize("marks_first", [False, True])
def test_a_call_can_be_paused_for_another(kind, compiled, marks_first, winner, graphs, monkeypatch):
    net = images_net() if kind == "images" else build(kind)
    fast = tb.optimized(tb.interruptible(net) if marks_first else net, compile=compiled)
    fast = fast if marks_first else tb.interruptible(fast)
    made, graphs.runs = graphs.made, 0

    @torch.inference_mode()
    def check(size):
        if kind == "images":
            return close(fast(IMAGES[:size]), net(IMAGES[:size]))
        assert_equals_alone(net, fast, of_lengths([11 * size, 3, 7][:size]))

    pauses = []

    def between_layers(_):
        if len(pauses) < 12:
            pauses.append(thread.submit(check, 1 + len(pauses) % 3).result())

    monkeypatch.setattr(running, "pauses", types.SimpleNamespace(between_layers=between_layers))
    with ThreadPoolExecutor(1) as thread:
        check(3)
    assert len(pauses) >= 4
    assert graphs.made == made
    assert graphs.runs >= 2 * (1 + len(pauses)) * compiled


def test_compiled_blocks_follow_the_weights(graphs):
    net = build("llama")
    fast = tb.optimized(net, compile=True)
    net.layers[0].mlp.up_proj.weight *= 2
    graphs.runs = 0
    with torch.inference_mode():
        assert_equals_alone(net, fast, of_lengths([70, 3]))
    assert graphs.runs == 2 and graphs.fast_products


@pytest.mark.parametrize("kind", ["layers", "images", "text"])
@pytest.mark.parametrize("of_forward", [False, True])
def test_the_author_s_own_compile_follows_the_weights(kind, of_forward, winner):
    layers = nn.Sequential(nn.Linear(56, 9), nn.GELU()).eval()
    net = {"layers": layers, "images": images_net(), "text": build("bert")}[kind]
    fast = tb.optimized(net)
    compiled = torch.compile(fast.forward if of_forward else fast, backend="eager")
    for _ in range(2):
        with torch.inference_mode():
            if kind == "text":
                assert_equals_alone(net, compiled, batch())
            else:
                close(compiled(IMAGES), net(IMAGES))
        fast.load_state_dict({k: (v * 0.9).to(v) for k, v in net.state_dict().items()})
    torch._dynamo.reset()


def test_unusual_inputs_work_and_can_still_be_resized(winner):
    net, x = nn.Sequential(nn.Linear(8, 9), nn.GELU()).eval(), torch.randn(3, 8)
    fast, expected = tb.optimized(net), net(x)
    close(fast(torch.complex(x, -x).conj().imag), expected)
    close(fast(x.to_sparse()), expected)
    close(torch.vmap(fast)(x), expected)
    for each in (fast(x), x):
        assert each.resize_(100).untyped_storage().nbytes() == 400


def test_a_block_that_is_compiled_as_written_follows_its_settings_and_hooks(winner, graphs):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(8, 8), 2

        def forward(self, x):
            self.last = self.layer(x).sin() * self.scale
            return self.last

    net, x = Scaled().eval(), torch.randn(3, 8, 8)
    fast = tb.optimized(net, compile=True)
    graphs.runs = 0
    with torch.inference_mode():
        close(fast(x.clone()), net.last)
        assert graphs.runs == 1
        fast.scale = 3
        close(fast(x.clone()), net(x))
        fast.scale = 2
        fast.layer.register_forward_hook(lambda _, args, out: out + 1)
        close(fast(x.clone()), net(x))


def test_a_compiler_that_fails_leaves_the_rest(winner, monkeypatch, said):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    net = build("bert")
    assert_equals_alone(net, tb.optimized(net, compile=True), batch())
    assert "not compiled, because then it raises ZeroDivisionError" in said()
    assert "no padding" in said()
