"""A pipeline's result as JSON. An array becomes nested lists, and a picture a PNG's data URL."""

import base64
import io
from typing import Any

import numpy as np
import orjson
import torch
from PIL import Image


def to_json(result: Any) -> bytes:
    return orjson.dumps(result, _plain, orjson.OPT_SERIALIZE_NUMPY)


def _plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    if torch.is_tensor(value):
        return (value.float() if value.is_floating_point() else value).cpu().contiguous().numpy()
    if isinstance(value, np.ndarray):  # orjson writes only those that are dense.
        return value.tolist()
    raise TypeError(f"the pipeline's result holds a {type(value).__name__}, which has no JSON form")
