"""Finds out what a Hugging Face model is for, and whether transformers can load all of it."""

import re
from pathlib import Path
from typing import Any

from ..._errors import ToolError
from ..._hub import model_file, model_json

# These have transformers' names, or the hub's where transformers has no pipeline.
TASKS = (
    "feature-extraction",
    "text-ranking",
    "text-classification",
    "token-classification",
    "image-classification",
    "text-generation",
    "automatic-speech-recognition",
)
# A model card may call these tasks by other names.
_CARD_TASKS = {
    "sentence-similarity": "feature-extraction",
    "text2text-generation": "text-generation",
    "translation": "text-generation",
    "summarization": "text-generation",
    "conversational": "text-generation",
}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_FILES_THAT_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")


class Refusal(ToolError):
    def __init__(self, name: str, problem: str, template: str = "text") -> None:
        advice = f"To write its code yourself, start from --template {template}"
        super().__init__(f"'{name}' {problem}. Nothing was written. {advice}")


def require_own_format(name: str) -> None:
    """Refuses whatever is not a whole model that transformers runs with its own code."""
    if adapter := model_json(name, "adapter_config.json"):
        kind, base = adapter.get("peft_type", "PEFT"), adapter.get("base_model_name_or_path")
        problem = f"is a {kind} adapter for {base!r}. Save the result of merge_and_unload() first"
        raise Refusal(name, problem)
    config, is_on_hub = model_json(name, "config.json"), not Path(name).is_dir()
    if "pretrained_cfg" in config:
        raise Refusal(name, "is a timm model, which this command does not serve", "fixed")
    if not _has_weights(name) and _has_onnx(name):
        raise Refusal(name, "is an ONNX export, with no PyTorch weights. Name the original model")
    if not config:
        raise Refusal(name, "has no config.json" + ", or the hub cannot be reached" * is_on_hub)
    modules = [each["type"] for each in model_json(name, "modules.json")]
    if any(model_json(name, file).get("auto_map") for file in _FILES_THAT_NAME_CODE) or not all(
        each.startswith("sentence_transformers.") for each in modules
    ):
        raise Refusal(name, "comes with remote code, which this command never runs")


def _has_weights(name: str) -> bool:
    from transformers.utils import has_file

    return any(has_file(name, each + index) for each in _WEIGHTS for index in ("", ".index.json"))


def _has_onnx(name: str) -> bool:
    from transformers.utils import has_file

    has_usual_file = any(has_file(name, each) for each in ("model.onnx", "onnx/model.onnx"))
    return has_usual_file or any(Path(name).glob("**/*.onnx"))


def choose_task(name: str, chosen: str | None) -> str:
    """The task to serve. Where the model's files leave it open, the user has to choose."""
    config = model_json(name, "config.json")
    architecture = str((config.get("architectures") or ["model of no stated class"])[0])
    possible, hinted = _possible_tasks(name, architecture, config), _hinted_tasks(name, config)
    if not possible:
        purpose = f" for {' or '.join(hinted)}" if hinted else ""
        problem = f"is a {architecture}{purpose}, and this command has no code for that class"
        if "feature-extraction" in hinted:
            problem += " unless a modules.json of sentence-transformers states its pooling"
        raise Refusal(name, problem, _template_for(architecture))
    if chosen and chosen not in possible:
        served = " or ".join(possible)
        raise Refusal(name, f"is a {architecture}, which is served for {served}, not for {chosen}")
    usual = possible[0]
    others = [each for each in hinted if each != usual]
    # Only the classes that score or generate text serve several purposes. Many rerankers' cards
    # say text-classification, so any sign of ranking settles it for a class that can rank.
    is_settled = not usual.startswith("text-") or (usual == "text-ranking" and usual in hinted)
    if chosen or is_settled or not others:
        return chosen or usual
    choices = " or ".join(f"--task {each}" for each in possible)
    unserved = ", which this command cannot serve with it" * (others[0] not in possible)
    raise ToolError(
        f"'{name}' is a {architecture}, but seems to be meant for {others[0]}{unserved}. "
        f"Nothing was written. To say what it should do, add {choices}"
    )


def _possible_tasks(name: str, architecture: str, config: dict[str, Any]) -> list[str]:
    """Those that can be served with the model's class. The usual one comes first."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

    library_kind = model_json(name, "config_sentence_transformers.json").get("model_type")
    if model_json(name, "modules.json") and library_kind != "CrossEncoder":
        return ["feature-extraction"]
    if architecture.endswith("ForSequenceClassification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        return ["text-ranking"] * (labels == 1) + ["text-classification"]
    if architecture.endswith("ForTokenClassification"):
        return ["token-classification"]
    if architecture.endswith("ForImageClassification"):
        return ["image-classification"]
    if architecture == "WhisperForConditionalGeneration":
        return ["automatic-speech-recognition"]
    generates = architecture.endswith(("ForConditionalGeneration", "MTModel"))
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) or (
        generates and config.get("model_type") in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    ):
        return ["text-generation"]
    return []


def _hinted_tasks(name: str, config: dict[str, Any]) -> list[str]:
    """What the model's card, name and labels say that it is for."""
    from huggingface_hub import metadata_load

    card = model_file(name, "README.md")
    stated = str(((card and metadata_load(card)) or {}).get("pipeline_tag") or "")
    title = (Path(name).name if Path(name).is_dir() else name).lower()
    library_kind = model_json(name, "config_sentence_transformers.json").get("model_type")
    labels = [str(each).lower() for each in (config.get("id2label") or {}).values()]
    hints = {
        "text-ranking": library_kind == "CrossEncoder" or re.search("rerank|cross-encoder", title),
        "feature-extraction": "embedding" in title,
        "zero-shot-classification": any(each.startswith("entail") for each in labels),
        "text-classification": config.get("problem_type") == "regression" and len(labels) == 1,
        _CARD_TASKS.get(stated, stated): stated,
    }
    return [task for task, is_hinted in hints.items() if is_hinted]


def _template_for(architecture: str) -> str:
    import transformers

    takes = getattr(getattr(transformers, architecture, None), "main_input_name", "input_ids")
    return "text" if takes == "input_ids" else "ragged"


def load_network(name: str, auto_class: str) -> Any:
    """Loads it as the written model will, since transformers makes up any weight that is absent."""
    import transformers

    if not _has_weights(name):
        raise Refusal(name, f"has no weights, expected {' or '.join(_WEIGHTS)}")
    net, report = getattr(transformers, auto_class).from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    # An embedder pools by itself, so its files often lack transformers' pooler.
    unused = ("pooler.",) if net.base_model is net else ()
    if missing := sorted(each for each in report["missing_keys"] if not each.startswith(unused)):
        problem = f"lacks {len(missing)} of the weights of {type(net).__name__}"
        raise Refusal(name, f"{problem}, such as {missing[0]}, which would be random")
    return net


def revision(name: str) -> str | None:
    """The hub's commit that the model's files were read from. A folder has none."""
    config = model_file(name, "config.json")
    return config.parent.name if config and not Path(name).is_dir() else None
