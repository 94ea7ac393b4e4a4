"""Random requests, and collate written plainly in NumPy to compare the kernels with."""

import numpy as np
import torch

import tritonbatch as tb
from tritonbatch._spec.dtypes import BF16, BYTES, DTYPES
from tritonbatch._spec.fields import InputField
from tritonbatch._tensors.layout import Layout


def awkward(random, array):
    """The same values, perhaps strided, reversed, in Fortran order or at an odd address."""
    way = random.integers(5)
    if way == 0:
        wide = np.empty([2 * size + 1 for size in array.shape], array.dtype)
        view = wide[tuple(slice(1, None, 2) for _ in array.shape)]
    elif way == 1:
        view = np.flip(np.empty_like(array))
    elif way == 2:
        view = np.empty_like(array, order="F")
    elif way == 3 and array.dtype != object:
        view = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    else:
        return array
    view[...] = array
    return view


def _values(random, dtype, shape):
    numbers = np.asarray(random.integers(0, 2 if dtype.kind == "b" else 100, shape))
    if dtype is BYTES:
        return np.array([b"%d\0" % n for n in numbers.flat], dtype=object).reshape(shape)
    if dtype is BF16:
        return torch.from_numpy(numbers).bfloat16()
    array = awkward(random, numbers.astype(dtype.storage))
    usable = array.flags.aligned and min(array.strides) >= 0
    return torch.from_numpy(array) if usable and random.random() < 0.3 else array


def random_case(seed, with_bytes=True):
    """Requests, and the declarations of their inputs."""
    random = np.random.default_rng(seed)
    rows = random.integers(0 if seed % 7 == 0 else 1, 4, random.integers(1, 6)).tolist()
    requests, inputs = [{} for _ in rows], {}
    for name in "abc"[: random.integers(1, 4)]:
        dtype = random.choice([d for d in DTYPES.values() if with_bytes or d is not BYTES])
        dims = [int(random.choice([-1, -1, 1, 3])) for _ in range(random.integers(5))]
        ragged = -1 in dims
        packed = dims.count(-1) == 1 and dims[0] == -1 and random.random() < 0.4
        inputs[name] = tb.Input(
            dims=dims,
            dtype=dtype.name,
            pad=b"<pad>"
            if dtype is BYTES
            else int(random.choice([0, 1] if dtype.kind == "b" else [0, 101])),
            side="left" if not packed and random.random() < 0.5 else "right",
            mask=f"{name}_mask" if ragged and not packed and random.random() < 0.7 else None,
            lengths=f"{name}_lengths" if ragged and random.random() < 0.5 else None,
            packed=f"{name}_offsets" if packed else None,
        )
        longest = 70 if dims.count(-1) == 1 else 6
        for request, count in zip(requests, rows, strict=True):
            shape = [count, *(random.integers(longest) if size < 0 else size for size in dims)]
            request[name] = _values(random, dtype, shape)
    return requests, inputs


def layout_of(inputs):
    return Layout([InputField(name, DTYPES[d.dtype], d.dims, d) for name, d in inputs.items()])


def plain(value):
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).cpu().numpy()


def collate(requests, inputs):
    batch = {}
    for name, declared in inputs.items():
        arrays = [plain(request[name]) for request in requests]
        axes = [axis for axis, size in enumerate(declared.dims) if size < 0]
        sizes = np.array([array.shape[1:] for array in arrays for _ in array], np.int64)
        sizes = sizes.reshape(sum(map(len, arrays)), len(declared.dims))
        longest = np.max([array.shape[1:] for array in arrays], axis=0).astype(int).tolist()
        data = np.full((len(sizes), *longest), declared.pad, arrays[0].dtype)
        mask = np.zeros((len(sizes), *(longest[axis] for axis in axes)), bool)
        rows = (array[index, ...] for array in arrays for index in range(len(array)))
        for index, row in enumerate(rows):
            window = [
                slice(whole - size, whole) if declared.side == "left" else slice(size)
                for size, whole in zip(row.shape, longest, strict=True)
            ]
            data[(index, *window, ...)] = row
            mask[(index, *(window[axis] for axis in axes))] = True
        batch[name] = data
        if declared.mask:
            batch[declared.mask] = mask
        if declared.lengths:
            batch[declared.lengths] = sizes[:, axes[0] if len(axes) == 1 else axes]
        if declared.packed:
            batch[name] = data[mask]
            batch[declared.packed] = np.cumsum([0, *sizes[:, 0]]).astype(np.int32)
    return batch


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(plain(found[name]), plain(value), name, strict=True)
