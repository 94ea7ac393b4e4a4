"""An optimized network behaves as its original does, whatever is done to either afterwards."""

import copy
import functools
import random
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from small_networks import batch, build, fix_races
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import tritonbatch as tb
from tritonbatch._networks.native import projection
from tritonbatch._networks.optimize.wiring import wiring_of

pytestmark = pytest.mark.usefixtures("inference")

WIDTH = 32
close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)


@pytest.fixture(autouse=True)
def fast_operators_win(monkeypatch):
    fix_races(monkeypatch)


def layer(is_image):
    return nn.Conv2d(WIDTH, WIDTH, 3, padding=1) if is_image else nn.Linear(WIDTH, WIDTH)


class Part(nn.Module):
    def __init__(self, is_image=False):
        super().__init__()
        self.a, self.b, self.act = layer(is_image), layer(is_image), nn.ReLU()
        self.norm = nn.BatchNorm2d(WIDTH) if is_image else nn.Identity()
        self.flag, self.previous, self.history = False, None, []
        self.register_buffer("calls", torch.zeros(()))

    def reset(self):
        self.previous = None
        self.history.clear()


class Residual(Part):
    def forward(self, x, extra):
        y = self.norm(self.b(self.act(self.a(x))))
        if not self.flag:
            y += x
        return functional.relu(y)


class Remembering(Part):
    def forward(self, x, extra):
        y = self.act(self.a(x))
        if self.previous is not None:
            y = y + self.previous
        self.previous = y.mean()
        return y


class Counting(Part):
    def forward(self, x, extra):
        self.history.append(len(x))
        self.calls += 1
        return self.act(self.a(x)) + sum(self.history) / 10 + self.calls / 10


class Optional(Part):
    def forward(self, x, extra):
        y = self.act(self.a(x))
        return y + extra if isinstance(extra, torch.Tensor) else y


class Defaulting(Part):
    def forward(self, x, extra):
        y = self.act(self.norm(self.a(x)))
        return y if extra is None else self.b(y) + extra


class Overwriting(Part):
    def forward(self, x, extra):
        first = self.a(x)
        if extra is not None:
            x.mul_(0.5)
        return first + self.b(x)


class Viewing(Part):
    def forward(self, x, extra):
        y = self.act(self.a(x))
        return y.view(len(y), -1).flip(1).view(y.shape) if len(y) == 3 else y


PARTS = (Residual, Residual, Remembering, Counting, Optional, Defaulting, Overwriting, Viewing)


class Net(nn.Module):
    def __init__(self, kinds, is_image=False):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 32, 32) if is_image else nn.Linear(3, WIDTH)
        self.parts = nn.ModuleList(kind(is_image) for kind in kinds)
        self.head = nn.Sequential(layer(is_image), nn.GELU())
        self.features = None
        self.eval()

    def forward(self, x, extra=None):
        x = self.stem(x)
        for part in self.parts:
            x = part(x, x.sin() * extra if extra else None)
        return self.head(x)

    def reset(self):
        for part in self.parts:
            part.reset()


def change(net, seed, is_image):
    """Makes one change, which is the same for the same seed."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    part, dtype = choose(list(net.parts)), net.stem.weight.dtype
    leaf, new = choose([part.a, part.b, net.head[0]]), layer(is_image).to(dtype).eval()
    weights = {name: 0.9 * each for name, each in net.state_dict().items() if each.ndim}
    changes = [
        net.reset,
        lambda: setattr(part, "flag", not part.flag),
        lambda: setattr(part, "act", choose([nn.Tanh(), nn.ReLU(True), nn.GELU()]).eval()),
        lambda: setattr(part, "a", new),
        lambda: setattr(net, "head", nn.Sequential(net.head[0], new)),
        lambda: net.head.append(new),
        lambda: net.parts.insert(0, choose(PARTS)(is_image).to(dtype).eval()),
        lambda: setattr(net.head[-1], "approximate", "tanh"),
        lambda: setattr(part.norm, "eps", 0.5),
        lambda: setattr(leaf, "padding_mode", "replicate"),
        lambda: setattr(leaf, "bias", None),
        lambda: setattr(leaf, "forward", lambda x, before=leaf.forward: before(x) / 2),
        lambda: leaf.weight.data[5, 7].add_(3),
        lambda: np.add.at(leaf.weight.detach().numpy(), (9, 2), 2),
        lambda: setattr(leaf.weight, "data", leaf.weight.data.flip(0)),
        lambda: net.load_state_dict(weights, strict=False, assign=choose([False, True])),
        lambda: net.to(choose([torch.float32, torch.float64])),
        lambda: part.norm.train(not part.norm.training),
        lambda: leaf.register_forward_hook(lambda _, args, out: out * 0.5),
        lambda: part.act.register_forward_pre_hook(lambda _, args: args[0] - 0.1),
        lambda: leaf.register_forward_hook(lambda _, args, y: setattr(net, "features", y.clone())),
    ]
    choose(changes)()


@pytest.mark.parametrize("seed", range(24))
def test_any_series_of_calls_and_changes_gives_the_original_s_results(seed):
    source, is_image = random.Random(seed), seed % 2 == 1
    torch.manual_seed(seed)
    net = Net(source.choices(PARTS, k=3), is_image)
    reference, fast = copy.deepcopy(net), tb.optimized(net)
    for _ in range(14):
        rows, extra = source.randint(1, 3), source.choice([None, 0.5])
        x = torch.randn((rows, 3, 128, 96) if is_image else (rows, 3), dtype=net.stem.weight.dtype)
        close(fast(x, extra), reference(x, extra))
        close(fast.features, reference.features)
        close(fast.state_dict(), reference.state_dict())
        step = source.randrange(10**6)
        change(reference, step, is_image)
        change(source.choice([fast, net]), step, is_image)
        if source.random() < 0.05:
            fast = tb.optimized(fast)


X = torch.randn(2, 3, generator=torch.Generator().manual_seed(0))


def test_reset_clears_the_state_that_a_call_has_left():
    net = Net([Remembering, Counting])
    reference, fast = copy.deepcopy(net), tb.optimized(net)
    assert (net.parts[0].previous, net.parts[1].history, net.parts[1].calls) == (None, [], 0)
    for each in (fast, reference):
        each(X + 5)
        each.reset()
    close(fast(X), reference(X))


def test_made_up_input_leaves_nothing_in_a_network():
    class Bank(Part):
        def forward(self, x, extra):
            self.bank[0] = self.notes.last = self.a.bias.data[0] = x.mean()
            self.notes.seen["rows"] = len(x)
            return self.a(x)

    net = Net([Bank])
    part = net.parts[0]
    part.register_buffer("bank", torch.zeros(1 << 19))
    part.notes = types.SimpleNamespace(last=None, seen={})
    before = copy.deepcopy(net.state_dict())
    tb.optimized(net)
    close(net.state_dict(), before, atol=0, rtol=0)
    assert vars(part.notes) == {"last": None, "seen": {}}


@pytest.mark.parametrize("kind", ["layers", "text"])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_hook_writes_where_the_caller_reads_and_sees_only_real_calls(kind, is_early):
    net, inputs = (Net([Residual]), {"x": X}) if kind == "layers" else (build("bert"), batch())
    part = net.parts[0].a if kind == "layers" else net.encoder.layer[0].output.dense
    modules = []

    def hook(module, args, output):
        net.features = module.features = output.clone()
        modules.append(module)

    fast = None if is_early else tb.optimized(net)
    part.register_forward_hook(hook)
    fast = fast or tb.optimized(net)
    fast(**inputs)
    found = fast.features
    assert len(modules) == 1 and modules[0] is part and part.features is found
    net(**inputs)
    close(found, net.features)


def test_a_text_network_that_keeps_notes_makes_one_call_with_the_padded_shape():
    net = build("bert")

    class Noting(type(net.encoder.layer[0].output)):
        def forward(self, *args):
            self.shapes.append(args[0].shape[:2])
            return super().forward(*args)

    output = net.encoder.layer[0].output
    output.__class__, output.shapes = Noting, []
    tb.optimized(net)(**batch())
    assert output.shapes == [(5, 9)]


@pytest.mark.parametrize("kind", [Optional, Defaulting, Overwriting])
def test_an_argument_that_only_some_calls_send(kind):
    net = Net([kind])
    fast = tb.optimized(net)
    for extra in (None, 2.0, None):
        close(fast(X, extra), net(X, extra))


def test_a_new_head_and_a_hook_are_kept_with_or_without_optimizing_again():
    net = build("bert", "ForSequenceClassification")
    reference, fast = copy.deepcopy(net), tb.optimized(net)
    head = nn.Linear(32, 7)
    for each in (fast, reference):
        each.classifier = head
        each.bert.pooler.register_forward_hook(lambda _, args, out: out * 2)
    for each in (fast, tb.optimized(fast)):
        close(each(**batch()).logits, reference(**batch()).logits)


@pytest.mark.parametrize("memory", ["torch", "inference", "file", "numpy", "lent to numpy"])
def test_a_write_to_one_value_through_an_old_alias_is_followed(memory, tmp_path, monkeypatch):
    with torch.inference_mode(memory == "inference"), torch.no_grad():
        net = nn.Sequential(nn.Linear(3, 40)).eval()
        alias = net[0].weight.data
        if memory == "file":
            safetensors.torch.save_file(net.state_dict(), tmp_path / "weights")
            net.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
            alias = net[0].weight.data
        elif memory == "numpy":
            alias = np.ones((40, 3), "f")
            net[0].weight.data = torch.from_numpy(alias)
        elif memory == "lent to numpy":
            alias = alias.numpy()
        twins = [tb.optimized(net), tb.optimized(net)]
        for value in (5, -7):
            alias[17, 1] = value
            assert net[0].weight[17, 1] == value
            for each in twins:
                close(each(X), net(X))
    if "numpy" not in memory:  # The weights are not packed again while they stay the same.
        monkeypatch.setattr(projection, "pack", None)
        close(twins[0](X), net(X))


@pytest.mark.parametrize("through_twin", [False, True])
def test_pruning_and_parametrizing_afterwards(through_twin):
    net = Net([Residual])
    fast = tb.optimized(net)
    part = (fast if through_twin else net).parts[0]
    prune.l1_unstructured(part.a, "weight", 0.5)
    close(fast(X), net(X))
    parametrizations.weight_norm(part.b)
    net.parts[0].b.parametrizations.weight.original0 *= 2
    close(fast(X), net(X))


def test_a_twin_passes_for_its_original_and_is_no_subclass_to_it():
    class Registered(nn.Sequential):
        def __init_subclass__(cls):
            raise AssertionError("the class has heard of its twin")

    net = Registered(nn.Linear(3, 4), nn.Linear(4, 4)).eval()
    fast = tb.optimized(net)
    assert {net[0]: "first"}[fast[0]] == "first"
    assert [type(each) for each in fast.modules()] == [Registered, nn.Linear, nn.Linear]
    assert repr(fast) == repr(net)
    fast[0] = fast[0].float()
    assert type(net[0]) is nn.Linear
    close(fast[:1](X), net[:1](X))


SWITCH = False


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x) if SWITCH else self.b(x),
        lambda self, x: self.a(x) if torch.is_grad_enabled() else self.b(x),
        lambda self, x: self.a(x) if self.history else self.b(x),
        lambda self, x: self.a(x) if isinstance(x, torch.Tensor) else x,
        lambda self, x: self.a(x) if x.ndim == 2 else x,
        lambda self, x: self.a(x) * self.calls,
        lambda self, x: self.reset() or self.a(x),
    ],
)
def test_code_that_could_take_another_way_later_is_never_replayed(forward):
    def made(code):
        return type("Block", (Part,), {"forward": code})().eval()

    assert wiring_of(made(lambda self, x: self.a(x)))
    assert wiring_of(made(forward)) is None
