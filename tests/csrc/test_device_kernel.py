"""The CUDA kernel's body over a simulated grid, and the staging logic, on CPU tensors."""

import numpy as np
import pytest
import reference
import torch
from simulated_gpu import Channel

import tritonbatch as tb
from tritonbatch._tensors import cuda, pytorch, staging

LIMIT = 2**30


@pytest.mark.parametrize("least_saving", [0, 2**40, None], ids=["compact", "padded", "no kernel"])
def test_staging_gives_the_bytes_of_the_host_kernel(least_saving):
    channel = Channel()
    launch = None if least_saving is None else channel.launch
    stager = staging.Stager(channel, launch, least_saving or 0)
    for seed in range(300):
        requests, inputs = reference.random_case(seed)
        batch = stager.collate(reference.layout_of(inputs), requests, LIMIT)
        channel.finish()
        reference.assert_same(batch, reference.collate(requests, inputs))
        for part, request in zip(tb.split(batch), requests, strict=True):
            reference.assert_same(part, request)
    assert (channel.launches > 50) == (launch is not None)


def tokens(*lengths, value=1):
    return [{"x": np.full((1, n), value), "y": np.ones((1, 3), np.float32)} for n in lengths]


LAYOUT = reference.layout_of(
    {
        "x": tb.Input(dims=[-1], dtype="INT64", mask="m", lengths="n"),
        "y": tb.Input(dims=[3], dtype="FP32"),
    }
)


def test_a_whole_call_is_one_copy_and_at_most_one_launch():
    channel = Channel()
    stager = staging.Stager(channel, channel.launch)
    batch = stager.collate(LAYOUT, tokens(*range(1, 65)), LIMIT)
    assert (len(channel.sizes), channel.launches) == (1, 0)
    base = batch["x"].untyped_storage().data_ptr()
    assert all((tensor.data_ptr() - base) % 256 == 0 for tensor in batch.values())
    mixed = [{k: torch.from_numpy(v) for k, v in each.items()} for each in tokens(5, 9)] + tokens(2)
    assert stager.collate(LAYOUT, mixed, LIMIT)["n"].tolist() == [5, 9, 2]
    assert (len(channel.sizes), channel.launches) == (2, 1)


def test_a_batch_that_is_mostly_padding_sends_its_real_bytes_only():
    channel = Channel()
    requests = tokens(*[3] * 31, 9000)
    batch = staging.Stager(channel, channel.launch).collate(LAYOUT, requests, LIMIT)
    assert channel.sizes[0] < batch["x"].nbytes / 20
    reference.assert_same(batch, LAYOUT.collate(requests, LIMIT, pytorch))


def test_buffers_are_reused_but_never_before_their_copy_has_landed():
    channel = Channel()
    stager = staging.Stager(channel, None)
    batches = [stager.collate(LAYOUT, tokens(4, value=value), LIMIT) for value in range(10)]
    channel.finish()
    assert [batch["x"].tolist() for batch in batches] == [[[value] * 4] for value in range(10)]
    assert len(channel.buffers) == staging.BUFFERS


def test_a_buffer_above_the_bound_is_not_kept(monkeypatch):
    monkeypatch.setattr(staging, "PINNED_BYTES", 8192)
    channel = Channel()
    stager = staging.Stager(channel, None)
    for length in (5000, 5000, 4, 4):
        stager.collate(LAYOUT, tokens(length), LIMIT)
        channel.finish()
    assert [size > 8192 for size in channel.buffers] == [True, True, False]


def test_more_blocks_than_the_grid_has_rows():
    channel = Channel()
    layout = reference.layout_of({"x": tb.Input(dims=[-1], dtype="UINT8")})
    rows = (torch.arange(66_000) % 251).to(torch.uint8).view(-1, 1, 1)
    batch = staging.Stager(channel, channel.launch).collate(
        layout, [{"x": row} for row in rows], LIMIT
    )
    assert torch.equal(batch["x"], rows[:, 0])


def missing(channel):
    raise ImportError


def failing(channel):
    raise RuntimeError("CUDA error: driver version is insufficient")


@pytest.mark.parametrize(
    ("load", "warning"),
    [
        (lambda channel: channel.launch, None),
        (missing, "was not built"),
        (failing, "driver version"),
        (lambda c: lambda blocks, count, *rest: c.launch(blocks, count - 1, *rest), "disagrees"),
    ],
)
def test_the_kernel_is_used_only_if_it_agrees_with_the_host_kernel(load, warning, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: empty(*a, **k).zero_())  # no stale answer
    channel, warnings = Channel(), []
    _, path = cuda.choose_stager(channel, lambda: load(channel), warnings.append)
    assert ("device kernel" in path) == (warning is None)
    assert [warning in text for text in warnings] == [True] * (warning is not None)
