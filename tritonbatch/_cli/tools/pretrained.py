"""Reads a Hugging Face model's own files, and says how to change an example so that it serves it.

Whatever comes from those files goes into the code as a number or through `_quoted`.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._errors import ToolError
from ..._hub import model_file, model_json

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
        return {"ids": self.tokenizer(%s, truncation=True, max_length=MAX_LENGTH).input_ids}

    def predict("""


@dataclass
class Draft:
    """The name of an example, and for each of its files the changes to make."""

    example: str
    changes: list[tuple[str, str, str]] = field(default_factory=list)
    warning: str = ""

    def change(self, pattern: str, new: str, file: str = "model.py") -> None:
        self.changes.append((file, pattern, new))

    def applied_to(self, file: str, text: str) -> str:
        """All places are found first, so no change can match the text that another has brought."""
        found = [(re.search(old, text), new) for name, old, new in self.changes if name == file]
        for match, new in sorted(found, key=lambda each: -each[0].start()):  # type: ignore[union-attr]
            assert match
            text = text[: match.start()] + new + text[match.end() :]
        return text


def adapt(given: str) -> Draft:
    try:
        import transformers
    except ImportError:
        raise ToolError("--from needs transformers. Run: pip install transformers") from None
    name = str(Path(given).resolve()) if Path(given).is_dir() else given
    try:
        config = model_json(name, "config.json")
        if not config:
            raise _refusal(name, "has no config.json, or the hub cannot be reached")
        architecture = str((config.get("architectures") or [""])[0])
        if config.get("auto_map") and not hasattr(transformers, architecture):
            raise _refusal(name, "needs remote code, which this command never runs")
        loaded = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        draft = _draft(name, architecture, loaded)
        _require_files(name, draft)
    except ToolError:
        raise
    except Exception as error:  # transformers raises many kinds for files that it cannot use.
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        raise _refusal(name, f"was not found, or its files cannot be read ({cause})") from None
    draft.change(r"(?m)^NAME = .*", f"NAME = {_quoted(name)}")
    if config.get("auto_map"):
        draft.warning = (
            f"'{name}' comes with remote code, which is not run. It is served by transformers' own "
            f"{architecture}, whose answers may differ from that code's"
        )
    return draft


def _require_files(name: str, draft: Draft) -> None:
    folder = Path(name)
    if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise _refusal(name, "has no weights")
    if draft.example != "image_labels":
        tokenizer = _tokenizer(name)  # Without files, transformers makes one that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise _refusal(name, "has no tokenizer files")


def _refusal(name: str, problem: str, template: str = "text") -> ToolError:
    advice = f"Nothing was written. To write its code yourself, start from --template {template}"
    return ToolError(f"'{name}' {problem}. {advice}")


def _quoted(text: str) -> str:
    return json.dumps(text) if text.isascii() else repr(text)


def _draft(name: str, architecture: str, config: Any) -> Draft:
    import transformers

    if model_json(name, "sentence_bert_config.json").get("processing_kwargs"):
        raise _refusal(name, "has processing_kwargs, which change how its texts are tokenized")
    if architecture.endswith("ForSequenceClassification"):
        if config.pad_token_id is None and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise _refusal(name, "cannot take a batch without a pad_token_id in its config.json")
        if config.num_labels == 1:
            return _reranker(name, config)
        return _with_scores(_for_text("text_class", _max_length(name, config)), config)
    if modules := model_json(name, "modules.json"):
        return _embedder(name, config, modules)
    if architecture.endswith("ForTokenClassification"):
        return _for_text("entities", _max_length(name, config))
    if architecture.endswith("ForImageClassification"):
        return _with_scores(Draft("image_labels"), config)
    if architecture == "WhisperForConditionalGeneration":
        return Draft("transcribe")
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return Draft("chat")
    generates = architecture.endswith(("ForConditionalGeneration", "MTModel"))
    if (
        generates
        and config.is_encoder_decoder
        and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    ):
        draft = Draft("chat")
        draft.change("import AutoModelForCausalLM", "import AutoModelForSeq2SeqLM")
        draft.change("= AutoModelForCausalLM", "= AutoModelForSeq2SeqLM")
        return draft
    takes = getattr(getattr(transformers, architecture, None), "main_input_name", "input_ids")
    template = "text" if takes == "input_ids" else "ragged"
    template = "chat" if generates or config.is_encoder_decoder else template
    raise _refusal(name, f"is a {architecture or 'model'}, a kind that is not known here", template)


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _max_length(name: str, config: Any) -> int:
    positions = getattr(config, "max_position_embeddings", 512)
    if positions < 1:
        raise _refusal(name, "states no greatest length")
    # RoBERTa and its kin list two positions that no token can take, as in 514.
    return int(min(_tokenizer(name).model_max_length, positions - 2 * (positions % 8 == 2)))


def _for_text(example: str, max_length: int) -> Draft:
    draft = Draft(example)
    draft.change(r"(?m)^MAX_LENGTH = \d+", f"MAX_LENGTH = {int(max_length)}")
    return draft


def _activation(name: str, path: str) -> str:
    if (kind := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise _refusal(name, f"has the activation {path!r}, expected one of {list(_ACTIVATIONS)}")
    return _ACTIVATIONS[kind]


def _with_scores(draft: Draft, config: Any) -> Draft:
    usual = ".softmax(-1)" if config.num_labels > 1 else ".sigmoid()"
    scores = {"multi_label_classification": ".sigmoid()", "regression": ""}
    draft.change(r"\.softmax\(-1\)", scores.get(config.problem_type, usual))
    return draft


def _reranker(name: str, config: Any) -> Draft:
    draft = _for_text("rerank", _max_length(name, config))
    listed = model_json(name, "config_sentence_transformers.json")
    if (listed.get("prompts") or {}).get(listed.get("default_prompt_name")):
        raise _refusal(name, "is a reranker with a prompt")
    activation = (
        listed.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    draft.change(r"logits\[:, 0\]", f"logits[:, 0]{_activation(name, activation or 'Sigmoid')}")
    if "token_type_ids" not in _tokenizer(name).model_input_names:
        draft.change(r'types="token_type_ids",\s+', "")
    return draft


def _embedder(name: str, config: Any, modules: list[dict[str, Any]]) -> Draft:
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    is_known = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_known or modules[0]["path"]:
        raise _refusal(name, f"has the modules {kinds}, which are not an embedder's usual ones")
    settings = model_json(name, "sentence_bert_config.json")
    draft = _for_text("text_embed", settings.get("max_seq_length") or _max_length(name, config))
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
            raise _refusal(name, "has a dense layer with a shortcut")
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
    encoder = (
        "AutoModelForTextEncoding"
        if config.is_encoder_decoder or "T5" in str(config.architectures)
        else "AutoModel"
    )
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
        raise _refusal(name, "leaves its prompt out of the pooling")
    prompts = {"": prompts.get(listed.get("default_prompt_name")), **prompts}
    pairs = ", ".join(f"{_quoted(key)}: {_quoted(text or '')}" for key, text in prompts.items())
    draft.change(r"(?m)^(?=\n\nclass )", f'PROMPTS = {{{pairs}}}  # "" is the default.\n')
    draft.change(r"tokenizer = .*\n.*", "self.tokenizer = AutoTokenizer.from_pretrained(NAME)")
    inputs = (
        '"text": tb.Input(decode=tb.decode.text(max_bytes=2**20)),',
        '"prompt_name": tb.Input(default=""),',
        '"ids": tb.Input(mask="mask", bounds=ids, dims=(-1,), dtype="INT64"),',
    )
    draft.change(
        r"self\.inputs = .*", "\n            ".join(["self.inputs = {", *inputs]) + "\n        }"
    )
    texts = "[each.lower() for each in texts]" if settings.get("do_lower_case") else "texts"
    draft.change(r"\n    def predict\(", _PROMPTED % texts)
    draft.change(r'input_ids=batch\["text"\]', 'input_ids=batch["ids"]')
    line = 'input { name: "prompt_name" data_type: TYPE_STRING dims: [1] optional: true }\n'
    draft.change(r"(?m)^(?=output )", line, "config.pbtxt")
