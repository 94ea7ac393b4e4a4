"""Recognises the faults that other libraries report with no type of their own.

torch's CPU allocator, cuBLAS and ONNX Runtime raise the same type for a lack of memory as for
anything else, so their words are all there is to go by. tritonbatch's own errors all have types.
"""

from .._errors import text_of

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "failed to allocate memory",
    "status_alloc_failed",
)
# After any of these, every further CUDA call in the process fails.
_DEAD_CONTEXT = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "launch failure",
    "uncorrectable",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    from_library = isinstance(error, RuntimeError) or "onnxruntime" in type(error).__module__
    return from_library and any(sign in text_of(error).lower() for sign in _OUT_OF_MEMORY)


def reports_dead_context(error: BaseException) -> bool:
    text = text_of(error) if isinstance(error, RuntimeError) else ""
    return text.startswith("CUDA error: ") and any(sign in text for sign in _DEAD_CONTEXT)
