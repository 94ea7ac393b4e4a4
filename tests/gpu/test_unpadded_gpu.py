"""`tb.optimized` on a GPU. The networks have random weights, so nothing is downloaded."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritonbatch as tb
from tritonbatch._networks.unpad import attention, varlen

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

LENGTHS = [70, 1, 33, 33, 9]
ARCHITECTURES = {
    "bert": {},
    "gpt2": {},
    "llama": {"num_key_value_heads": 2},
    "modernbert": {"local_attention": 16},
}


def build(kind, dtype, layers=2):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        intermediate_size=128,
        initializer_range=0.1,
        **ARCHITECTURES[kind],
    )
    return transformers.AutoModel.from_config(config).to("cuda", dtype).eval()


def batch():
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(3, 999, mask.shape, generator=torch.Generator().manual_seed(0))
    return ids.cuda(), mask.cuda()


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "atol"), [(torch.float32, 2e-3), (torch.float16, 0.03), (torch.bfloat16, 0.2)]
)
@torch.inference_mode()
def test_each_row_equals_the_row_alone(kind, dtype, atol, caplog):
    net = build(kind, dtype)
    wrapped = tb.optimized(net)
    ids, right = batch()
    for mask in (right, right.flip(1)):
        hidden = wrapped(ids, attention_mask=mask).last_hidden_state
        assert hidden.isfinite().all()
        for row, real in enumerate(mask):
            alone = net(ids[row][real][None]).last_hidden_state[0]
            torch.testing.assert_close(hidden[row][real], alone, atol=atol, rtol=0)
    assert "runs with its padding" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.inference_mode()
def test_attention_takes_one_launch_for_each_layer(dtype, monkeypatch):
    wrapped = tb.unpadded(build("bert", dtype))
    kernels = []

    def find_kernel(*args):
        kernels.append(varlen.find_kernel(*args))
        return kernels[-1]

    monkeypatch.setattr(attention, "find_kernel", find_kernel)
    wrapped(*batch())
    assert len(kernels) == 2
    assert all(kernels)


@torch.inference_mode()
def test_more_layers_do_not_wait_for_the_device_more_often():
    def waits(layers):
        wrapped, inputs = tb.unpadded(build("bert", torch.float16, layers)), batch()
        wrapped(*inputs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            caught.clear()  # Switching that mode on warns too.
            try:
                wrapped(*inputs)
                return len(caught)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert waits(6) == waits(2) > 0


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.filterwarnings("ignore")
@torch.inference_mode()
def test_compiled_blocks_serve_any_shape_on_another_thread(dtype, caplog):
    net = build("bert", torch.float32)
    wrapped, (ids, mask) = tb.optimized(net, dtype=dtype, compile=True), batch()

    @torch.inference_mode()
    def serve(rows):
        return wrapped(ids[:rows], mask[:rows]).pooler_output

    with ThreadPoolExecutor(1) as thread:
        answers = list(thread.map(serve, (5, 2, 5, 1, 5)))
    for found in answers:
        expected = net(ids, mask).pooler_output[: len(found)]
        torch.testing.assert_close(found, expected, atol=0.1 if dtype else 2e-3, rtol=0)
    assert "not compiled" not in caplog.text
