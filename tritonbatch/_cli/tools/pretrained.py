"""Reads a Hugging Face model's own files, and says how to change an example so that it serves it.

Whatever comes from those files goes into the code as a number or through `_quoted`.
"""

import importlib.util
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._errors import ToolError
from ..._hub import model_file, model_json
from .checkpoint import Refusal, choose_task, load_network, require_own_format, revision

# For each pooling, its flag in older files of sentence-transformers, and its expression.
_POOLINGS = {
    "cls": ("cls_token", "hidden[:, 0]"),
    "max": ("max_tokens", "hidden.masked_fill(mask == 0, -torch.inf).amax(1)"),
    "mean": ("mean_tokens", "(hidden * mask).sum(1) / mask.sum(1)"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", "(hidden * mask).sum(1) / mask.sum(1).sqrt()"),
    "weightedmean": (
        "weightedmean_tokens",
        "(hidden * mask * mask.cumsum(1)).sum(1) / (mask * mask.cumsum(1)).sum(1)",
    ),
    "lasttoken": ("lasttoken", "hidden[torch.arange(len(hidden)), mask.sum((1, 2)) - 1]"),
}
_ACTIVATIONS = {"Identity": "", "Sigmoid": ".sigmoid()", "Tanh": ".tanh()", "ReLU": ".relu()"}
# sentence-transformers reads the first of these files that a model has.
_SETTINGS_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Each of these settings is followed, or changes no answer.
_KNOWN_SETTINGS = {
    "max_seq_length",
    "do_lower_case",
    "unpad_inputs",
    "transformer_task",
    "modality_config",
    "module_output_name",
}
_NORMALIZE = "vectors = functional.normalize(vectors)"
_DENSE_IMPORTS = """from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file
"""
_DENSE = """\
        weights = load_state_dict(cached_file(NAME, {file}))
        keys = [key for key in ("linear.weight", "linear.bias") if key in weights]
        self.dense{number} = [weights[key].float().to(self.device) for key in keys]
"""
_PROMPTED = """
    def preprocess(self, rows):
        names = [each.decode(errors="replace") for each in rows["prompt_name"]]
        if unknown := set(names) - PROMPTS.keys():
            raise tb.RequestError(f"'prompt_name' is {unknown}, expected one of {list(PROMPTS)}")
        texts = [PROMPTS[name] + text for name, text in zip(names, rows["text"])]
        # One text at a time is tokenized, because a long one takes much memory until it is cut.
        cut = {"truncation": True, "max_length": MAX_LENGTH}
        return {"ids": [self.tokenizer(%s, **cut).input_ids for text in texts]}

    def predict("""


@dataclass
class Draft:
    """The name of an example, and for each of its files the changes to make."""

    example: str
    changes: list[tuple[str, str, str]] = field(default_factory=list)
    task: str = ""
    revision: str | None = None

    def change(self, pattern: str, new: str, file: str = "model.py") -> None:
        self.changes.append((file, pattern, new))

    def applied_to(self, file: str, text: str) -> str:
        """All places are found first, so no change can match the text that another has brought."""
        found = [(re.search(old, text), new) for name, old, new in self.changes if name == file]
        for match, new in sorted(found, key=lambda each: -each[0].start()):  # type: ignore[union-attr]
            assert match
            text = text[: match.start()] + new + text[match.end() :]
        if self.revision and file == "model.py":
            loads = r"(?m)^(?!NAME = )(.*(?:from_pretrained|cached_file)\(NAME[^()]*)\)"
            text = re.sub(loads, r"\1, revision=REVISION)", text)
        return text


def adapt(given: str, chosen_task: str | None, dtype: str | None) -> Draft:
    if not importlib.util.find_spec("transformers"):
        raise ToolError("--from needs transformers. Run: pip install transformers")
    name = str(Path(given).resolve()) if Path(given).is_dir() else given
    try:
        require_own_format(name)
        task = choose_task(name, chosen_task)
        draft = _draft(name, task)
        draft.task, draft.revision = task, revision(name)
    except ToolError:
        raise
    except Exception as error:  # transformers raises many kinds for files that it cannot use.
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        problem = "has files that" if Path(name).is_dir() else "was not found, or its files"
        raise Refusal(name, f"{problem} cannot be read ({cause})") from None
    if dtype not in (None, "fp32") and draft.example in ("chat", "transcribe"):
        lowering = f"        self.net = tb.optimized(self.net, dtype={_quoted(dtype)})\n"
        draft.change(r"(?m)^(?=        self.tokenizer = )", lowering)
    elif dtype not in (None, "fp32"):
        draft.change(r"(?<=to\(self.device\))(?=\))", f", dtype={_quoted(dtype)}")
    pin = f"\nREVISION = {_quoted(draft.revision)}" if draft.revision else ""
    draft.change(r"(?m)^NAME = .*", f"NAME = {_quoted(name)}{pin}")
    return draft


def _quoted(text: str) -> str:
    return json.dumps(text) if text.isascii() else repr(text)


def _draft(name: str, task: str) -> Draft:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if task == "image-classification":
        load_network(name, "AutoModelForImageClassification")
        transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return _with_scores(Draft("image_labels"), config)
    if task == "automatic-speech-recognition":
        _load_for_text(name, "AutoModelForSpeechSeq2Seq")
        return Draft("transcribe")
    if task == "text-generation":
        if not config.is_encoder_decoder and "ForConditional" in config.architectures[0]:
            raise Refusal(name, "takes sound or images beside its text", "chat")
        auto_class = f"AutoModelFor{'Seq2SeqLM' if config.is_encoder_decoder else 'CausalLM'}"
        _load_for_text(name, auto_class)
        draft = Draft("chat")
        draft.change("import AutoModelForCausalLM", f"import {auto_class}")
        draft.change("= AutoModelForCausalLM", f"= {auto_class}")
        return draft
    if task == "feature-extraction":
        return _embedder(name, config)
    if task == "token-classification":
        return _for_text("entities", _max_length(name, config, "AutoModelForTokenClassification"))
    if config.pad_token_id is None and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Refusal(name, "cannot take a batch without a pad_token_id in its config.json")
    if task == "text-ranking":
        return _reranker(name, config)
    max_length = _max_length(name, config, "AutoModelForSequenceClassification")
    return _with_scores(_for_text("text_class", max_length), config)


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers has made up an empty one.
        raise Refusal(name, "has no tokenizer files")
    return tokenizer


def _load_for_text(name: str, auto_class: str) -> tuple[Any, Any]:
    return load_network(name, auto_class), _tokenizer(name)


def _max_length(name: str, config: Any, auto_class: str, stated: int | None = None) -> int:
    """The most tokens in a text: as stated, or else the tokenizer's, and within the positions."""
    positions = getattr(config, "max_position_embeddings", stated or 512)
    if positions < 1 and not stated:
        raise Refusal(name, "states no greatest length")
    net, tokenizer = _load_for_text(name, auto_class)
    for path, table in net.named_modules():
        # RoBERTa and its kin count their positions from the pad id on.
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            positions = len(table.weight) - table.padding_idx - 1
    return int(min(stated or tokenizer.model_max_length, positions if positions > 0 else math.inf))


def _settings(name: str, task: str) -> dict[str, Any]:
    """Those of a sentence-transformers folder. It refuses any that the examples do not follow."""
    settings: dict[str, Any] = next(
        filter(None, (model_json(name, f) for f in _SETTINGS_FILES)), {}
    )
    if unknown := [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]:
        raise Refusal(name, f"has {' and '.join(unknown)}, which would change its answers")
    modalities = settings.get("modality_config", {})
    if "message" in modalities:
        raise Refusal(name, "puts its texts into a chat template, which would change its answers")
    method = modalities.get("text", {}).get("method", "forward")
    if (settings.get("transformer_task", task), method) != (task, "forward"):
        found = f"{settings.get('transformer_task', task)} by {method}()"
        raise Refusal(name, f"runs its network for {found}, expected {task} by forward()")
    return settings


def _for_text(example: str, max_length: int) -> Draft:
    draft = Draft(example)
    draft.change(r"(?m)^MAX_LENGTH = \d+", f"MAX_LENGTH = {int(max_length)}")
    return draft


def _activation(name: str, path: str) -> str:
    if (kind := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise Refusal(name, f"has the activation {path!r}, expected one of {list(_ACTIVATIONS)}")
    return _ACTIVATIONS[kind]


def _with_scores(draft: Draft, config: Any) -> Draft:
    usual = ".softmax(-1)" if config.num_labels > 1 else ".sigmoid()"
    scores = {"multi_label_classification": ".sigmoid()", "regression": ""}
    draft.change(r"\.softmax\(-1\)", scores.get(config.problem_type, usual))
    return draft


def _reranker(name: str, config: Any) -> Draft:
    settings = _settings(name, "sequence-classification")
    modules = model_json(name, "modules.json")
    if len(modules) > 1 or settings.get("do_lower_case"):
        raise Refusal(name, "is a reranker with further modules or with do_lower_case")
    if not modules and _tokenizer(name).chat_template:
        raise Refusal(name, "puts its texts into a chat template, which would change its answers")
    auto_class, stated = "AutoModelForSequenceClassification", settings.get("max_seq_length")
    draft = _for_text("rerank", _max_length(name, config, auto_class, stated))
    listed = model_json(name, "config_sentence_transformers.json")
    if (listed.get("prompts") or {}).get(listed.get("default_prompt_name")):
        raise Refusal(name, "is a reranker with a prompt")
    activation = (
        listed.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    draft.change(r"logits\[:, 0\]", f"logits[:, 0]{_activation(name, activation or 'Sigmoid')}")
    if "token_type_ids" not in _tokenizer(name).model_input_names:
        draft.change(r'types="token_type_ids",\s+', "")
    return draft


def _embedder(name: str, config: Any) -> Draft:
    modules = model_json(name, "modules.json")
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    is_known = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_known or modules[0]["path"]:
        raise Refusal(name, f"has the modules {kinds}, which are not an embedder's usual ones")
    settings = _settings(name, "feature-extraction")
    is_t5 = config.is_encoder_decoder or "T5" in str(config.architectures)
    encoder = "AutoModelForTextEncoding" if is_t5 else "AutoModel"
    stated = settings.get("max_seq_length")
    draft = _for_text("text_embed", _max_length(name, config, encoder, stated))
    pooling = model_json(name, f"{modules[1]['path']}/config.json")
    modes = pooling.get("pooling_mode") or [
        mode for mode, (flag, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    parts = [_POOLINGS[each][1] for each in ([modes] if isinstance(modes, str) else modes)]
    steps = [
        f"vectors = {parts[0]}"
        if len(parts) == 1
        else f"vectors = torch.cat([{', '.join(parts)}], 1)"
    ]
    size, loads, imports = len(parts) * config.hidden_size, "", ""
    for number, (kind, module) in enumerate(zip(kinds[2:], modules[2:], strict=True)):
        if kind == "Normalize":
            steps.append(_NORMALIZE)
            continue
        dense = model_json(name, f"{module['path']}/config.json")
        if dense.get("use_residual"):
            raise Refusal(name, "has a dense layer with a shortcut")
        file = f"{module['path']}/model.safetensors"
        file = file if model_file(name, file) else f"{module['path']}/pytorch_model.bin"
        imports, loads = _DENSE_IMPORTS, loads + _DENSE.format(file=_quoted(file), number=number)
        activation = _activation(name, dense["activation_function"])
        steps.append(f"vectors = functional.linear(vectors, *self.dense{number}){activation}")
        size = int(dense["out_features"])
    listed = model_json(name, "config_sentence_transformers.json")
    if kept := listed.get("truncate_dim"):
        size = min(size, int(kept))
        steps.append(f"vectors = vectors[:, :{size}]")
    draft.change(r"(?s)vectors = .*normalize\(vectors\)", "\n        ".join(steps))
    draft.change(r"(?m)^(?=        self.net = )", loads)
    draft.change(r"dims: \[384\]", f"dims: [{size}]", "config.pbtxt")
    draft.change("= AutoModel", f"= {encoder}")
    _add_prompts(draft, name, listed, settings, pooling)
    draft.change("import AutoModel, .*\n", f"import {encoder}, AutoTokenizer\n{imports}")
    draft.change("^", "import torch\n" if "torch." in "".join(steps) else "")
    return draft


def _add_prompts(draft: Draft, name: str, listed: Any, settings: Any, pooling: Any) -> None:
    """Lets a request name its prompt."""
    prompts = listed.get("prompts") or {}
    if not (any(prompts.values()) or settings.get("do_lower_case")):
        return
    if any(prompts.values()) and not pooling.get("include_prompt", True):
        raise Refusal(name, "leaves its prompt out of the pooling")
    prompts = {"": prompts.get(listed.get("default_prompt_name")), **prompts}
    pairs = ", ".join(f"{_quoted(key)}: {_quoted(text or '')}" for key, text in prompts.items())
    draft.change(r"(?m)^(?=\n\nclass )", f'PROMPTS = {{{pairs}}}  # "" is the default.\n')
    loading = "self.tokenizer = AutoTokenizer.from_pretrained(NAME)"
    draft.change(
        r"tokenizer = .*\n.*", f"{loading}\n        pad = self.tokenizer.pad_token_id or 0"
    )
    inputs = (
        '"text": tb.Input(decode=tb.decode.text(max_bytes=2**20)),',
        '"prompt_name": tb.Input(default=""),',
        '"ids": tb.Input(mask="mask", pad=pad, bounds=ids, dims=(-1,), dtype="INT64"),',
    )
    draft.change(
        r"self\.inputs = .*", "\n            ".join(["self.inputs = {", *inputs]) + "\n        }"
    )
    text = "text.lower()" if settings.get("do_lower_case") else "text"
    draft.change(r"\n    def predict\(", _PROMPTED % text)
    draft.change(r'input_ids=batch\["text"\]', 'input_ids=batch["ids"]')
    line = 'input { name: "prompt_name" data_type: TYPE_STRING dims: [1] optional: true }\n'
    draft.change(r"(?m)^(?=output )", line, "config.pbtxt")
