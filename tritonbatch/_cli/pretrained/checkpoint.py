"""A model that transformers can load whole, with its own code."""

import functools
import math
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .source import WEIGHTS, Refusal, Source

_FILES_THAT_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
# Only training reads the first. Files often lack the second, which few tasks read.
_TRAINING_WEIGHT, _POOLER = "masked_spec_embed", "pooler."
_HEAD_WEIGHTS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_TABLE_WEIGHTS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight", "shared.weight")
_HEAD_SETTINGS = ("id2label", "problem_type", "pad_token_id", "vocab_size")


@dataclass
class Checkpoint:
    """
    Attributes:
        adapter: A LoRA adapter, which is to be merged into the `base`.
        merges: Whether that can be done. `load` finds this out, and `lacks_pooler`.
    """

    base: Source
    adapter: Source | None = None
    merges: bool = True
    lacks_pooler: bool = False

    @classmethod
    def open(cls, source: Source) -> "Checkpoint":
        if not (adapter := source.json("adapter_config.json")):
            return cls(_in_own_format(source))
        kind, name = adapter.get("peft_type"), adapter.get("base_model_name_or_path")
        if kind != "LORA" or adapter.get("alora_invocation_tokens") or not name:
            problem = (
                f"is a {kind} adapter for {name!r}, expected a LoRA that can be merged into it"
            )
            raise Refusal(source, problem)
        if not source.has("adapter_model.safetensors", "adapter_model.bin"):
            raise Refusal(source, f"is a LORA adapter for {name!r}, but has no weights")
        return cls(_in_own_format(Source.find(name, adapter.get("revision"))), source)

    @property
    def given(self) -> Source:
        return self.adapter or self.base

    def holder_of(self, file: str) -> Source:
        """An adapter's own files win over those of its base."""
        return self.given if self.given.file(file) else self.base

    def json(self, file: str) -> Any:
        return self.holder_of(file).json(file)

    @functools.cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        return self.holder_of("config.json").load(AutoConfig, **self.new_sizes)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self.holder_of("tokenizer_config.json").load(AutoTokenizer)

    def require_tokenizer(self) -> None:
        """With no files, transformers makes up an empty one."""
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise Refusal(self.given, "has no tokenizer files")

    @functools.cached_property
    def new_sizes(self) -> dict[str, int]:
        """An adapter may bring other labels, or more tokens, than the config states."""
        config, sizes = self.json("config.json"), dict[str, int]()
        stated = {
            "num_labels": len(config.get("id2label") or ()),
            "vocab_size": config.get("vocab_size"),
        }
        for key, ends in (("num_labels", _HEAD_WEIGHTS), ("vocab_size", _TABLE_WEIGHTS)):
            rows = [
                len(each) for name, each in self._adapter_weights.items() if name.endswith(ends)
            ]
            sizes |= {key: min(rows)} if rows and min(rows) != stated[key] else {}
        return sizes

    @property
    def changes_config(self) -> bool:
        own, base = self.json("config.json"), self.base.json("config.json")
        return bool(self.new_sizes) or any(own.get(key) != base.get(key) for key in _HEAD_SETTINGS)

    def load(self, auto_class: str, needs_pooler: bool = True) -> Any:
        """Loads it as the written model will, since transformers makes up any weight that is
        absent."""
        import transformers

        if not self.base.has_weights():
            raise Refusal(self.base, f"has no weights, expected {' or '.join(WEIGHTS)}")
        loader = getattr(transformers, auto_class)
        options = {"config": self.config, "ignore_mismatched_sizes": True}
        net, report = self.base.load(loader, output_loading_info=True, **options)
        absent = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
        self.lacks_pooler = any(_POOLER in each for each in absent)
        unused = (_TRAINING_WEIGHT,) if needs_pooler else (_TRAINING_WEIGHT, _POOLER)
        supplied = [each.replace(".base_layer.", ".") for each in self._adapter_weights]
        missing = [
            name
            for name in sorted(absent)
            if not any(each in name for each in unused)
            and not any(each.endswith(f".{name}") for each in supplied)
        ]
        if missing:
            problem = f"lacks {len(missing)} of the weights of {type(net).__name__}"
            raise Refusal(self.given, f"{problem}, such as {missing[0]}, which would be random")
        return self._adapted(net) if self.adapter else net

    def max_length(self, auto_class: str, stated: int | None = None) -> int:
        """The most tokens in a text: as stated, or else the tokenizer's, and within the
        positions."""
        from ..._networks.tables import Tables

        positions = getattr(self.config, "max_position_embeddings", stated or 512)
        if positions < 1 and not stated:
            raise Refusal(self.given, "states no greatest length")
        net = self.load(auto_class, needs_pooler="For" in auto_class)
        self.require_tokenizer()
        limits = (Tables(net).most_tokens, positions if positions > 0 else math.inf)
        return int(min(stated or self.tokenizer.model_max_length, *limits))

    @functools.cached_property
    def _adapter_weights(self) -> dict[str, Any]:
        from transformers.modeling_utils import load_state_dict

        if not self.adapter:
            return {}
        path = self.adapter.file("adapter_model.safetensors") or self.adapter.file(
            "adapter_model.bin"
        )
        return dict(load_state_dict(str(path)))

    def _adapted(self, net: Any) -> Any:
        """PEFT passes over the weights of layers that it does not find, so they are counted."""
        from peft import PeftModel, get_peft_model_state_dict

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The refusal below says the same.
            adapted = PeftModel.from_pretrained(net, self.given.name, revision=self.given.revision)
        used = get_peft_model_state_dict(adapted, save_embedding_layers=False)
        given = {name for name in self._adapter_weights if ".lora_" in name}
        if stray := sorted(given ^ {name for name in used if ".lora_" in name}):
            problem = f"does not fit the {type(net).__name__} of its base, as {stray[0]} shows"
            raise Refusal(self.given, problem)
        # A weight that two layers share would, if merged, carry one layer's adapter to the other.
        owners = Counter(id(each) for _, each in net.named_parameters(remove_duplicate=False))
        layers = [each.base_layer for each in net.modules() if hasattr(each, "base_layer")]
        self.merges = all(owners[id(each)] == 1 for layer in layers for each in layer.parameters())
        return adapted.get_base_model()


def _in_own_format(source: Source) -> Source:
    config = source.json("config.json")
    has_onnx = source.has("model.onnx", "onnx/model.onnx") or any(Path(source.name).rglob("*.onnx"))
    if has_onnx and not source.has_weights():
        raise Refusal(source, "is an ONNX export, with no PyTorch weights. Name the original model")
    if not config:
        unreachable = "" if source.is_folder else ", or the hub cannot be reached"
        raise Refusal(source, f"has no config.json{unreachable}")
    modules = [each["type"] for each in source.json("modules.json")]
    if any(source.json(file).get("auto_map") for file in _FILES_THAT_NAME_CODE) or not all(
        each.startswith("sentence_transformers.") for each in modules
    ):
        raise Refusal(source, "comes with remote code, which this command never runs")
    return source
