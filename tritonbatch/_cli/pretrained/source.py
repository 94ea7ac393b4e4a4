"""A model's files, on the hub at one revision or in a folder."""

import fnmatch
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.utils import CallbackIOWrapper

from ..._errors import ToolError

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# These hold the same weights for other frameworks, or are no part of the model.
_NOT_COPIED = (
    *(".*", "onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*"),
    *("*.onnx", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite", "*.pt", "*.pth"),
)


class Refusal(ToolError):
    def __init__(self, source: "Source", problem: str, template: str = "text") -> None:
        advice = f"To write its code yourself, start from --template {template}"
        super().__init__(f"'{source.name}' {problem}. Nothing was written. {advice}")


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        revision: The hub's commit. A folder has none.
    """

    name: str
    revision: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Source":
        """Pins the commit that a branch or a tag now stands for."""
        if Path(name).is_dir():
            if revision:
                raise ToolError(f"got --revision, expected none for the folder '{name}'")
            return cls(str(Path(name).resolve()))
        named = cls(name, revision)
        found = named.file("config.json") or named.file("adapter_config.json")
        return cls(name, found.parent.name) if found else named

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def file(self, name: str) -> Path | None:
        """None if the model has no such file, or if that is not to be had without a connection."""
        if self.is_folder:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except EntryNotFoundError:
            return None

    def json(self, name: str) -> Any:
        """A missing file counts as an empty object."""
        path = self.file(name)
        return json.loads(path.read_bytes()) if path else {}

    def has(self, *names: str) -> bool:
        """Whether it has any of these files, none of which is downloaded."""
        from transformers.utils import has_file

        return any(has_file(self.name, each, revision=self.revision) for each in names)

    def has_weights(self) -> bool:
        return self.has(*(each + index for each in WEIGHTS for index in ("", ".index.json")))

    def load(self, loader: Any, **options: Any) -> Any:
        options |= {"revision": self.revision, "trust_remote_code": False}
        return loader.from_pretrained(self.name, **options)

    def copy_to(self, folder: Path) -> None:
        files = {name: path for name in self._needed_files() if (path := self.file(name))}
        total = sum(path.stat().st_size for path in files.values())
        with tqdm(desc=f"copying to {folder}", total=total, unit="B", unit_scale=True) as bar:
            for name, path in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as original, (folder / name).open("xb") as copy:
                    shutil.copyfileobj(CallbackIOWrapper(bar.update, original), copy)

    def _needed_files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        if self.is_folder:
            # A model repository may lie within the folder, and hold earlier copies.
            models = {each.parent for each in Path(self.name).rglob("config.pbtxt")} - {
                Path(self.name)
            }
            paths = (each for each in Path(self.name).rglob("*") if models.isdisjoint(each.parents))
            names = [str(each.relative_to(self.name)) for each in paths]
        else:
            names = list_repo_files(self.name, revision=self.revision)
        has_safetensors = self.has(WEIGHTS[0], f"{WEIGHTS[0]}.index.json")
        unwanted = (*_NOT_COPIED, *["pytorch_model*.bin*"] * has_safetensors)
        return [n for n in names if not any(fnmatch.fnmatch(n, each) for each in unwanted)]
