"""The small files of a Hugging Face model, by its name on the hub or from its folder."""

import json
from pathlib import Path
from typing import Any


def model_file(model: str, name: str) -> Path | None:
    """None if the model has no such file, or if that is not to be had without a connection."""
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, name))
    except EntryNotFoundError:
        return None


def model_json(model: str, name: str) -> Any:
    """A missing file counts as an empty object."""
    path = model_file(model, name)
    return json.loads(path.read_bytes()) if path else {}
