"""The kernels for attention, products and convolutions, against torch in double precision."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.dlpack import to_dlpack

from tritonbatch import _layers
from tritonbatch._networks.optimize import panels, winograd


def attend(query, key, value, lengths, window=(-1, -1), threads=1, lanes=16):
    found = np.full(query.shape, np.nan, np.float32)
    offsets = [0, *itertools.accumulate(lengths)]
    _layers.attend(query, key, value, found, offsets, window, 0.3, threads, lanes)
    return found


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 0), (3, 20), (0, 0)])
def test_attention_equals_torch_s_on_each_row(lanes, window):
    random = np.random.default_rng(0)
    for size, heads, shared, lengths in ((7, 3, 3, [33, 0, 1, 16, 17]), (64, 4, 2, [190, 5])):
        merged = 3 * random.standard_normal((sum(lengths), heads + 2 * shared, size), np.float32)
        parts = np.split(merged, [heads, heads + shared], 1)
        found = attend(*parts, lengths, window, threads=2, lanes=lanes)
        rows = (torch.from_numpy(each).double().split(lengths) for each in (*parts, found))
        for *row, mine in zip(*rows, strict=True):
            before, after = (len(mine) if reach < 0 else reach for reach in window)
            band = torch.ones(len(mine), len(mine), dtype=torch.bool).triu(-before).tril(after)
            row = [
                each.repeat_interleave(heads // each.shape[1], 1).transpose(0, 1) for each in row
            ]
            expected = functional.scaled_dot_product_attention(*row, band, scale=0.3)
            torch.testing.assert_close(mine, expected.transpose(0, 1), atol=2e-4, rtol=0)


def test_a_nan_reaches_its_own_row_only():
    parts = np.ones((3, 9, 1, 4), np.float32)
    parts[1, 4, 0, 0] = np.nan
    assert np.isnan(attend(*parts, [3, 4, 2])).all((1, 2)).tolist() == [0] * 3 + [1] * 4 + [0] * 2


@pytest.mark.parametrize(
    ("change", "lengths"),
    [
        (lambda key: key, [3, 3]),
        (lambda key: key, [6, -1]),
        (lambda key: key[:4], [5]),
        (lambda key: key[:, :2], [5]),
        (lambda key: key[..., ::-1], [5]),
    ],
)
def test_attention_refuses_arrays_that_disagree(change, lengths):
    query = np.ones((5, 3, 4), np.float32)
    with pytest.raises(ValueError, match="expected"):
        attend(query, change(query), change(query), lengths)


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


@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_over_a_scattered_cache_equals_torch_s(size, has_bias):
    random = np.random.default_rng(0)
    query = random.standard_normal((4, 6, size), np.float32)
    keys, values = random.standard_normal((2, 80, 2, size), np.float32)
    bias = random.standard_normal((6, 40), np.float32) if has_bias else None
    places, found = random.permutation(80).reshape(2, 40), np.empty_like(query)
    spans = np.array([[0, 0, 1], [0, 3, 20], [1, 0, 40], [1, 23, 39]])
    _layers.attend_cached(query, keys, values, found, places, spans, bias, 0.3, 2)
    for token, (row, first, end) in enumerate(spans):
        seen = [np.repeat(each[places[row, first:end]], 3, 1) for each in (keys, values)]
        scores = 0.3 * np.einsum("hs,phs->hp", query[token].astype(float), seen[0])
        scores += bias[:, : end - first][:, ::-1] if has_bias else 0
        expected = np.einsum("hp,phs->hs", torch.tensor(scores).softmax(1).numpy(), seen[1])
        np.testing.assert_allclose(found[token], expected, atol=1e-5)
    for wrong in ((places + 1, spans), (places, spans + 1)):
        with pytest.raises(ValueError, match="within the cache"):
            _layers.attend_cached(query, keys, values, found, *wrong, bias, 0.3, 2)


def multiply(values, weight, bias=None, shortcut=None, activation="", lanes=16):
    result = torch.empty(*values.shape[:-1], weight.shape[-2])
    given = (values, panels.to_panels(weight, lanes), bias, shortcut, result)
    arrays = [None if each is None else panels.lend(each) for each in given]
    _layers.multiply_panels(*arrays, activation, weight.shape[:-2].numel(), 2, lanes)
    return result


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_the_product_by_panels_equals_torch_s(lanes, saved_as):
    torch.manual_seed(0)
    shapes = [(1, rows, 7, 97) for rows in range(13)]
    shapes += [(1, 1, 1, 1), (1, 45, 1100, 70), (1, 250, 70, 130), (5, 121, 40, 100)]
    for number, (groups, rows, inputs, outputs) in enumerate(shapes):
        values, activation = torch.randn(groups, rows, inputs), ("", "relu", "gelu")[number % 3]
        weight = torch.randn(groups, outputs, inputs).to(saved_as).float()
        expected, bias, shortcut = values.double() @ weight.double().mT, None, None
        if number % 2:
            expected += (bias := torch.randn(outputs))
        if number % 4 < 2:
            expected += (shortcut := torch.randn(expected.shape))
        found = multiply(values, weight, bias, shortcut, activation, lanes)
        expected = getattr(functional, activation)(expected) if activation else expected
        torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=0)
    assert panels.to_panels(weight).nbytes == 5 * 128 * 40 * saved_as.itemsize


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_fused_activation_is_exact_and_hides_no_nan(lanes, activation):
    extremes = torch.tensor([-3e38, -1e20, 1e-30, 1e20, 3e38, torch.inf, torch.nan])
    values = torch.cat([torch.linspace(-12, 12, 4001), extremes])[:, None]
    found = multiply(values, torch.ones(1, 1), activation=activation, lanes=lanes)
    expected = getattr(functional, activation)(values.double()).float()
    expected[-2] = torch.inf  # Some of torch's kernels make a NaN of it.
    torch.testing.assert_close(found, expected, atol=4e-7, rtol=2e-7, equal_nan=True)


@pytest.mark.parametrize("short", range(5))
def test_the_product_by_panels_refuses_arrays_that_disagree(short):
    weight = panels.to_panels(torch.randn(70, 3))
    given = (torch.ones(4, 3), weight, torch.ones(70), torch.ones(4, 70), torch.ones(4, 70))
    arrays = [panels.lend(each[int(number == short) :]) for number, each in enumerate(given)]
    with pytest.raises(ValueError, match="agree"):
        _layers.multiply_panels(*arrays, "", 1, 1)
