import copy
import gc
import pickle
import sys
import threading
import types

import numpy as np
import pytest
import reference
import torch

import tritonbatch as tb
from tritonbatch import _kernel


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_collate_equals_numpy_and_split_undoes_it(first):
    for seed in range(first, first + 100):
        requests, inputs = reference.random_case(seed)
        batch = tb.collate(requests, inputs)
        reference.assert_same(batch, reference.collate(requests, inputs))
        for part, request in zip(tb.split(batch), requests, strict=True):
            reference.assert_same(part, request)


def test_rows_of_any_count_merge():
    batch = tb.collate([{"x": np.ones((1, 15))}, {"x": np.ones((3, 20))}])
    assert list(batch) == ["x"]
    assert batch["x"].sum(1).tolist() == [15, 20, 20, 20]


def test_the_mask_is_there_for_one_request_and_for_equal_lengths():
    for count in (1, 3):
        batch = tb.collate([{"x": np.ones((1, 4, 80))}] * count, {"x": tb.Input(mask="m")})
        assert batch["m"].tolist() == [[True] * 4] * count


def test_without_dims_the_axes_that_differ_are_variable():
    requests = [{"x": np.ones((1, 3, 2, 5))}, {"x": np.ones((1, 3, 4, 1))}]
    batch = tb.collate(requests, {"x": tb.Input(mask="m", lengths="n")})
    assert batch["m"].shape == (2, 4, 5)
    assert batch["n"].tolist() == [[2, 5], [4, 1]]


def test_lists_text_other_byte_orders_and_tensors_with_gradients_are_taken():
    requests = (
        {"x": np.array([[1, 2]], ">f4"), "t": [["a", "b"]]},
        types.MappingProxyType({"x": torch.ones(1, 1, requires_grad=True), "t": np.array([["c"]])}),
    )
    batch = tb.collate(iter(requests))
    assert batch["x"].tolist() == [[1, 2], [1, 0]]
    assert batch["t"].tolist() == [["a", "b"], ["c", b""]]


def test_any_dlpack_producer_is_read():
    class Foreign:
        def __dlpack__(self):
            return torch.arange(6).view(2, 3).T.__dlpack__()

    assert tb.collate([{"x": Foreign()}])["x"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_defaults_fill_in():
    requests = [{"x": np.ones((2, 1))}, {"x": np.ones((1, 1)), "scale": np.float32([[3]])}]
    for ordered, expected in ((requests, [2, 2, 3]), (requests[::-1], [3, 2, 2])):
        batch = tb.collate(ordered, {"scale": tb.Input(default=2)})
        assert batch["scale"].dtype is torch.float32
        assert batch["scale"][:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"x": np.ones((1, 3), np.int32)}, r"request 1: input 'x' is INT32, expected FP64"),
        (
            {"x": np.ones((1, 3, 2))},
            r"request 1: input 'x' has shape \[1, 3, 2\], expected \[rows, -1\]",
        ),
        ({"y": np.ones((1, 3))}, r"request 1: input 'x' is missing"),
        ({"x": np.ones((1, 3), complex)}, r"request 1: input 'x' has type complex128"),
        ({"x": None}, r"request 1: input 'x' is of type NoneType"),
        ({"x": np.float64(1)}, r"request 1: input 'x' has shape \[\]"),
        ({"x": [[1.0], [1.0, 2.0]]}, r"request 1: input 'x' has rows of different shapes"),
        ([1, 2], r"request 1 is list"),
    ],
)
def test_a_bad_request_is_named(second, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tb.collate([{"x": np.ones((1, 3))}, second])


def test_inputs_must_agree_on_rows_and_be_present():
    with pytest.raises(ValueError, match="'y' has 2 rows, expected 1"):
        tb.collate([{"x": np.ones((1, 3)), "y": np.ones((2, 3))}])
    with pytest.raises(ValueError, match="no requests"):
        tb.collate([])
    with pytest.raises(ValueError, match="'typo' is missing"):
        tb.collate([{"x": np.ones((1, 3))}], {"typo": tb.Input()})


@pytest.mark.parametrize(
    "dtype", ["int8", "uint16", "int32", "uint64", "float16", "float32", "bfloat16"]
)
def test_bounds_are_inclusive_in_every_type(dtype):
    def attempt(value):
        row = torch.tensor([[3, 9, value, 9]]).to(getattr(torch, dtype))[:, ::2]
        return tb.collate([{"x": row}], {"x": tb.Input(bounds=(2, 5))})

    assert [attempt(value)["x"][0, 1].item() for value in (2, 5)] == [2, 5]
    for value in (1, 6, *([float("nan")] if "float" in dtype else [])):
        with pytest.raises(ValueError, match=f"input 'x' holds {value}.*from 2.* to 5"):
            attempt(value)


def test_bounds_are_exact_at_64_bits_and_rounded_for_floats():
    top = 2**63 - 2
    with pytest.raises(ValueError, match="holds"):
        tb.collate([{"x": np.array([[top + 1]])}], {"x": tb.Input(bounds=(0, top))})
    assert tb.collate([{"x": np.float32([[0.1]])}], {"x": tb.Input(bounds=(0, 0.1))})["x"] > 0


def test_padded_size_is_refused_before_it_is_allocated():
    crossed = [{"x": np.zeros(shape, np.uint8)} for shape in ((1, 1, 200000), (1, 200000, 1))]
    with pytest.raises(ValueError, match="80000000000 bytes"):
        tb.collate(crossed)


def test_size_arithmetic_does_not_wrap():
    shapes = ((1, 1, 2**40), (1, 2**40, 1))
    with pytest.raises(OverflowError):
        tb.collate(
            [{"x": np.broadcast_to(np.uint8(0), shape)} for shape in shapes], max_bytes=2**63 - 1
        )
    with pytest.raises(OverflowError, match="32 bits"):
        tb.collate([{"x": np.broadcast_to(np.uint8(0), (1, 2**31))}], {"x": tb.Input(packed="o")})


def test_split_refuses_parts_outside_the_array():
    for shapes in ([[3, 2]], [[1, 4]], [[1, -1]], [[1, 1, 1]]):
        with pytest.raises(ValueError, match="array"):
            _kernel.split(np.ones((2, 3)), np.array(shapes), False, False, None, False)


def test_references_to_objects_are_balanced():
    item, pad = bytes(100), bytes(101)
    requests = [{"x": np.array([[item] * size], dtype=object)} for size in (1, 3)]
    inputs = {"x": tb.Input(pad=pad)}
    tb.split(tb.collate(requests, inputs))
    before = sys.getrefcount(item), sys.getrefcount(pad)
    parts = tb.split(tb.collate(requests, inputs))
    assert sys.getrefcount(item) == before[0] + 4
    del parts
    gc.collect()
    assert (sys.getrefcount(item), sys.getrefcount(pad)) == before


def test_a_buffer_is_reused_only_when_nothing_holds_it():
    def filled(value):
        return tb.collate([{"x": np.full((1, 300_001), value, np.float32)}])["x"]

    first = filled(1)
    address, view = first.data_ptr(), first[0, :5]
    del first
    assert filled(2).data_ptr() != address
    assert view.tolist() == [1] * 5
    del view
    assert filled(3).data_ptr() == address


def test_a_large_copy_on_several_threads_is_right():
    _kernel.set_threads(4)
    random = np.random.default_rng(0)
    requests = [{"x": random.random((2, size, 80), np.float32)} for size in range(500, 4500, 300)]
    inputs = {"x": tb.Input(dims=(-1, 80), pad=-1.5, mask="m")}
    reference.assert_same(tb.collate(requests, inputs), reference.collate(requests, inputs))
    _kernel.set_threads(torch.get_num_threads())


@pytest.mark.parametrize(
    ("dtype", "pad", "side", "threads"),
    [("u1", 7, "left", 1), ("i2", 258, "right", 4), ("f4", 0, "right", 1), ("f8", 0.1, "left", 4)],
)
def test_a_batch_too_large_for_the_cache_is_right_at_every_alignment(dtype, pad, side, threads):
    _kernel.set_threads(threads)
    size = np.dtype(dtype).itemsize
    longest = 2**19 // size + 1  # odd, so that the rows start at every place in a cache line
    noise = np.random.default_rng(0).integers(0, 64, longest * size + 80, np.uint8)
    lengths = [0, 1, longest - 1, longest, *range(4090 // size, longest, longest // 70)]
    requests = [{"x": noise[at : at + n * size].view(dtype)[None]} for at, n in enumerate(lengths)]
    inputs = {"x": tb.Input(dims=(-1,), pad=pad, side=side, mask="m")}
    batch = tb.collate(requests, inputs)
    _kernel.set_threads(torch.get_num_threads())
    assert batch["x"].nbytes > 32 << 20
    reference.assert_same(batch, reference.collate(requests, inputs))


def test_a_large_copy_releases_the_gil():
    layout = reference.layout_of({"x": tb.Input(dims=(-1,), dtype="UINT8")})
    requests = [{"x": np.ones((1, 2**22), np.uint8)[:, ::2]}]
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go
    try:
        other.start()
        gate.release()
        for _ in range(200):
            if ran:
                break
            layout.trusting.collate(requests, 2**30)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copied_or_pickled_batch_can_still_be_split(clone):
    requests = [{"x": [[1, 2]], "text": [["a"]]}, {"x": [[3]], "text": [["b", "c"]]}]
    parts = tb.split(clone(tb.collate(requests, {"x": tb.Input(side="left", mask="m")})))
    assert [{name: part.tolist() for name, part in each.items()} for each in parts] == requests


@pytest.mark.parametrize(("row", "pad"), [([0.5], 0), (["a"], b""), ([True], False)])
def test_an_empty_list_takes_its_neighbours_type(row, pad):
    assert tb.collate([{"x": [row]}, {"x": [[]]}])["x"].tolist() == [row, [pad]]
    assert tb.collate([{"x": np.ones((1, 0), "i4")}, {"x": [[]]}])["x"].dtype is torch.int32


def test_split_trims_results_as_declared():
    batch = tb.collate(
        [{"x": np.ones((2, 2))}, {"x": np.ones((1, 3))}], {"x": tb.Input(side="left")}
    )
    grid = torch.arange(9).view(3, 3)
    results = {"a": grid, "b": grid, "c": torch.arange(4), "d": grid, "n": [1, 3, 0]}
    outputs = {
        "a": tb.Output(like="x"),
        "b": tb.Output(lengths="n", pad=-1),
        "c": tb.Output(counts="n"),
    }
    first, second = (
        {k: v.tolist() for k, v in part.items()} for part in tb.split(batch, results, outputs)
    )
    assert first == {
        "a": [[1, 2], [4, 5]],
        "b": [[0, -1, -1], [3, 4, 5]],
        "c": [[0, 0, 0], [1, 2, 3]],
        "d": [[0, 1, 2], [3, 4, 5]],
    }
    assert second == {"a": [[6, 7, 8]], "b": [[]], "c": [[]], "d": [[6, 7, 8]]}


def test_a_scalar_default_takes_its_own_request_s_length():
    requests = [{"x": np.ones((1, 2)), "t": np.ones((1, 2), int)}, {"x": np.ones((1, 5))}]
    batch = tb.collate(requests, {"t": tb.Input(default=7, lengths="n")})
    assert (batch["t"].tolist(), batch["n"].tolist()) == ([[1, 1, 0, 0, 0], [7] * 5], [2, 5])


def test_negated_views_are_read_right_and_sparse_tensors_refused():
    negated = torch.tensor([[1 + 2j, 3 + 4j]]).conj().imag
    assert tb.collate([{"x": negated}])["x"].tolist() == [[-2, -4]]
    with pytest.raises(TypeError, match="expected a dense one"):
        tb.collate([{"x": torch.eye(2).to_sparse()}])
