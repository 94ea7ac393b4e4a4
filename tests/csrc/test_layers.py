"""The kernels of every instruction set, against torch in double precision."""

import pytest
import torch
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from tritonbatch import _layers
from tritonbatch._generation.paged import PagedCache, Run, TokenShape
from tritonbatch._networks.native import programs
from tritonbatch._networks.native.panels import Format, pack, unpack
from tritonbatch._networks.native.programs import (
    FIRST_TENSOR,
    Attention,
    Layout,
    Operator,
    Program,
    Reach,
    Span,
    attend,
    product_program,
)
from tritonbatch._networks.optimize import winograd

REACHES = [Reach(), Reach(after=0), Reach(5, 0), Reach(3, 20), Reach(0, 0), Reach(-1, 0, 7)]


@pytest.fixture(params=_layers.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(programs, "instruction_set", request.param)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield request.param
    torch.set_num_threads(threads)


def plain_attention(attention, query, key, value, bias=0):
    """The queries are the last of the keys' tokens. It takes and returns `[tokens, heads,
    size]`."""
    keys = torch.arange(len(key))
    places, (before, after, chunk) = keys[len(key) - len(query) :, None], attention.reach
    allowed = ((keys >= places - before) | (before < 0)) & ((keys <= places + after) | (after < 0))
    allowed &= (keys // chunk == places // chunk) | (chunk < 0)
    query, key, value = (
        each.double().repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)
        for each in (query, key, value)
    )
    scores = attention.scale * query @ key.mT
    scores = (scores / cap).tanh() * cap if (cap := attention.softcap) else scores
    weights = (scores + bias).masked_fill(~allowed, -torch.inf).softmax(-1)
    return (weights @ value).transpose(0, 1).float()


def whole_rows(lengths):
    return [Span(each, 0, each) for each in lengths]


@pytest.mark.parametrize("reach", REACHES)
def test_attention_equals_torch_s_on_each_row(instruction_set, reach):
    cases = ((7, 3, 3, [33, 1, 16, 17]), (64, 4, 2, [190, 5]), (48, 2, 1, [130]), (40, 60, 1, [3]))
    for number, (size, heads, shared, lengths) in enumerate(cases):
        parts = [2 * torch.randn(sum(lengths), count, size) for count in (heads, shared, shared)]
        attention = Attention(0.3, reach, softcap=4.0 * (number == 2))
        found = attend(attention, Layout(whole_rows(lengths)), *parts)
        rows = zip(*(each.split(lengths) for each in parts), strict=True)
        expected = torch.cat([plain_attention(attention, *row) for row in rows])
        torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)


def test_attention_with_a_bias_for_each_pair_of_positions(instruction_set):
    parts, bias, attention = torch.randn(3, 21, 2, 16), torch.randn(2, 21, 21), Attention(1, bias=0)
    found = attend(attention, Layout(whole_rows([21]), biases=[bias]), *parts)
    torch.testing.assert_close(found, plain_attention(attention, *parts, bias), atol=2e-5, rtol=0)


@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_over_a_scattered_cache_has_the_same_bits_in_any_steps(
    instruction_set, size, has_bias
):
    query, (key, value) = torch.randn(120, 6, size), torch.randn(2, 120, 2, size)
    bias, table = torch.randn(6, 130), torch.randperm(12)[:8].tolist()
    attention = Attention(0.3, Reach(100, 0), layer=1, bias=0 if has_bias else -1)

    def in_steps(ends):
        cache = PagedCache(TokenShape(2, 2, size, torch.float32, torch.device("cpu")), 12, 16)
        cache.tensor.fill_(torch.nan)
        for first, end in zip([0, *ends], ends, strict=False):
            layout = cache.layout([Run([0] * (end - first), first, table, [], 0)], [bias])
            yield attend(attention, layout, *(each[first:end] for each in (query, key, value)))
        source = cache.layout([Run([0, 0], 9, [], table, 50)], [])
        yield attend(Attention(0.3, layer=1), source, query[:2])

    found, distances = (
        torch.cat(list(in_steps([120]))),
        torch.arange(120) - torch.arange(120)[:, None],
    )
    assert torch.equal(found, torch.cat(list(in_steps([1, 2, 19, 64, 65, 119, 120]))))
    own = plain_attention(attention, query, key, value, bias[:, distances - 1] * has_bias)
    to_source = plain_attention(Attention(0.3), query[:2], key[:50], value[:50])
    torch.testing.assert_close(found, torch.cat([own, to_source]), atol=1e-5, rtol=0)


def test_a_nan_reaches_its_own_row_only(instruction_set):
    parts = torch.ones(3, 9, 2, 16)
    parts[1:, 4] = torch.nan
    found = attend(Attention(1), Layout(whole_rows([3, 4, 2])), *parts)
    assert found.isnan().any(1).any(1).tolist() == [0] * 3 + [1] * 4 + [0] * 2


CACHE = torch.zeros(1, 2, 2, 16 * 3 * 4)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(whole_rows([3, 3])),
        Layout(whole_rows([6, -1])),
        Layout([Span(5, 2, 7)]),
        Layout([Span(5, 0, 5, [2])], cache=CACHE),
        Layout([Span(5, 12, 17, [0])], cache=CACHE),
        Layout([Span(5, 0, 9, [0])], cache=CACHE),
        Layout([Span(5, 0, 5, [0])], cache=CACHE[:0]),
    ],
)
def test_attention_refuses_rows_that_disagree_with_its_tokens_or_its_cache(layout):
    with pytest.raises(ValueError, match="expected"):
        attend(Attention(1), layout, *torch.ones(3, 5, 3, 4))


@pytest.mark.parametrize("bias", [torch.ones(3, 4, 4), torch.ones(2, 5, 5), torch.ones(3, 9)])
def test_attention_refuses_a_bias_that_it_would_read_beyond(bias):
    with pytest.raises(ValueError, match="expected a bias"):
        attend(
            Attention(1, bias=0), Layout(whole_rows([5]), biases=[bias]), *torch.ones(3, 5, 3, 4)
        )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 10), (2, 61, 52)])
@pytest.mark.parametrize("relu", [False, True])
def test_winograd_equals_the_direct_convolution(shape, relu):
    random = torch.Generator().manual_seed(0)
    images = torch.randn(shape[0], 32, *shape[1:], generator=random)
    weight, bias = torch.randn(48, 32, 3, 3, generator=random) / 17, torch.arange(48.0) / 48
    expected = functional.conv2d(images.double(), weight.double(), bias.double(), padding=1)
    found = winograd.convolve(images, winograd.pack(weight), bias, relu)
    torch.testing.assert_close(
        found.double(), expected.relu() if relu else expected, atol=1e-4, rtol=0
    )


def test_winograd_refuses_tiles_of_another_size():
    with pytest.raises(ValueError, match="36 values"):
        _layers.to_tiles(to_dlpack(torch.ones(1, 5, 4, 16)), to_dlpack(torch.ones(36 * 16)), 1)


@pytest.mark.parametrize("tiles", [torch.ones(1).expand(36 * 16), torch.ones(36 * 16).half()])
def test_a_tensor_that_is_not_dense_fp32_is_refused(tiles):
    with pytest.raises(ValueError, match="dense CPU tensor of FP32"):
        _layers.to_tiles(to_dlpack(torch.ones(1, 4, 4, 16)), to_dlpack(tiles), 1)


@pytest.mark.parametrize("format", Format)
def test_a_product_equals_torch_s_and_gives_a_row_the_same_bits_alone(instruction_set, format):
    if format == Format.BF16_ONLY and "512" in instruction_set and not _layers.HAS_FAST_BF16_DOTS:
        format = Format.BF16  # This processor is never asked for that instruction.
    shapes = [(1, rows, 6, 97) for rows in range(14)]
    shapes += [(1, 1, 2, 1), (1, 45, 1100, 70), (1, 250, 70, 130), (5, 21, 40, 100)]
    for number, (groups, rows, inputs, outputs) in enumerate(shapes):
        values, weights = torch.randn(rows, groups, inputs), torch.randn(groups, outputs, inputs)
        bias = torch.randn(outputs) if number % 2 else None
        given = [values.flatten(1), *[torch.randn(rows, groups * outputs)] * (number % 4 < 2)]
        panels = [pack(each, bias, format) for each in weights]
        program = product_program(panels, len(given) > 1, relu=not number % 3)
        rounded = torch.stack(list(map(unpack, panels)))
        largest_error = [0, 2**-8, 2**-8, 0.5 / 127][format] * weights.abs().amax(2, True)
        assert ((rounded - weights).abs() <= 1.001 * largest_error).all()
        values = values.bfloat16() if format == Format.BF16_ONLY else values
        expected = torch.einsum("rgi,goi->rgo", values.double(), rounded.double())
        expected = (expected + (0 if bias is None else bias)).flatten(1) + sum(given[1:])
        found, tolerance = program.run(given), 1e-2 if format == Format.INT8 else 1e-3
        expected = expected if number % 3 else expected.relu()
        torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=0)
        assert torch.equal(program.run([each[-1:] for each in given]), found[-1:])


def test_integers_never_overflow_and_hide_no_nan(instruction_set):
    values = torch.tensor([[1.0], [-1e30], [1e-20], [0], [1], [1]]).repeat(1, 20000)
    values[4, 7], values[5, 19999] = torch.nan, torch.inf
    found = product_program(
        [pack(torch.ones(1, 20000).index_fill(1, torch.tensor(0), 0), None, Format.INT8)]
    ).run([values])[:, 0]
    torch.testing.assert_close(found[:4], 19999 * values[:4, 0], atol=0, rtol=1e-3)
    assert not found[4:].isfinite().any()


def one_instruction(operator, length, left, right=None, result=None):
    program = Program([0, 0, 0, length, length, result or length])
    places = [(FIRST_TENSOR + 2, 0, 1), left, right or left]
    program.stages.add_instructions([(operator, length, *(n for each in places for n in each))])
    return program


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        (Operator.GELU, lambda x, _: functional.gelu(x).where(x < 1e30, x)),
        (Operator.SIGMOID, lambda x, _: x.sigmoid()),
        (Operator.RSQRT, lambda x, _: x.rsqrt()),
        (Operator.MAXIMUM, torch.maximum),
        (Operator.MINIMUM, torch.minimum),
        (Operator.DIVIDE, torch.div),
    ],
)
def test_an_operator_is_exact_and_hides_no_nan(instruction_set, operator, function):
    extremes = torch.tensor([-3e38, -1e20, 1e-30, 1e20, 3e38, torch.inf, torch.nan])
    values = torch.cat([torch.linspace(-12, 12, 4002), extremes])[None]
    program = one_instruction(operator, 4009, (FIRST_TENSOR, 0, 1), (FIRST_TENSOR + 1, 4008, -1))
    expected = function(values.double(), values.flip(1).double()).float()
    torch.testing.assert_close(
        program.run([values, values]), expected, atol=5e-7, rtol=3e-7, equal_nan=True
    )


@pytest.mark.parametrize(
    "operand", [(FIRST_TENSOR, 1, 1), (FIRST_TENSOR, 0, -1), (9, 0, 0), (0, 0, 0)]
)
def test_a_program_refuses_a_place_outside_its_spaces(operand):
    with pytest.raises(ValueError, match="places within their spaces"):
        one_instruction(Operator.COPY, 4, operand)


def test_a_product_refuses_tensors_that_disagree():
    panels = pack(torch.randn(70, 3), None, Format.FP32)
    with pytest.raises(ValueError, match="strips that agree"):
        product_program([panels._replace(strips=panels.strips[1:])])
    with pytest.raises(ValueError, match="a row for each token"):
        product_program([panels], True).run([torch.ones(4, 3), torch.ones(3, 70)])
