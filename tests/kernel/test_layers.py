"""The kernels for attention, products and convolutions, against torch in double precision."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from tritonbatch import _layers
from tritonbatch._networks import panels, winograd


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
        _layers.to_tiles(np.ones((1, 5, 4, 16), np.float32), np.ones(36 * 16, np.float32), 1)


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


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_product_by_panels_equals_torch_s(lanes):
    torch.manual_seed(0)
    shapes = [(rows, 7, 33) for rows in range(13)] + [(1, 1, 1), (75, 2100, 70)]
    for rows, inputs, outputs in shapes:
        values, bias = torch.randn(rows, inputs), torch.randn(outputs)
        weight, found = torch.randn(outputs, inputs).bfloat16().float(), torch.empty(rows, outputs)
        arrays = [each.numpy() for each in (values, panels.to_panels(weight), bias, found)]
        _layers.multiply_panels(*arrays, 2, lanes)
        expected = functional.linear(values.double(), weight.double(), bias.double())
        torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="agree"):
        _layers.multiply_panels(arrays[0][1:], *arrays[1:], 1)
