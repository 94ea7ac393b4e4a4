"""Finds out what a Hugging Face model is for."""

import re
from pathlib import Path
from typing import Any

from ..._errors import ToolError
from ..._pipelines.tasks import TASKS as PIPELINE_TASKS
from .checkpoint import Checkpoint
from .source import Refusal

# These have transformers' names, or the hub's where transformers has no pipeline.
TASKS = ("text-generation", "text-ranking", "question-answering", "image-to-text", *PIPELINE_TASKS)
# A model card may call these tasks by other names.
_CARD_TASKS = {
    "sentence-similarity": "feature-extraction",
    "text2text-generation": "text-generation",
    "translation": "text-generation",
    "summarization": "text-generation",
    "conversational": "text-generation",
    "text-to-speech": "text-to-audio",
}
# For each task, the classes that load its networks, without their "AutoModel". A network that
# suits several tasks is usually meant for the first of them.
_AUTO_CLASSES = {
    "text-generation": ("ForSeq2SeqLM", "ForCausalLM"),
    "text-ranking": ("ForSequenceClassification",),
    "text-classification": ("ForSequenceClassification",),
    "zero-shot-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "fill-mask": ("ForMaskedLM",),
    "text-to-audio": ("ForTextToWaveform",),
    "image-classification": ("ForImageClassification",),
    "object-detection": ("ForObjectDetection",),
    "image-segmentation": (
        "ForImageSegmentation",
        "ForSemanticSegmentation",
        "ForUniversalSegmentation",
    ),
    "depth-estimation": ("ForDepthEstimation",),
    "zero-shot-image-classification": ("ForZeroShotImageClassification",),
    "zero-shot-object-detection": ("ForZeroShotObjectDetection",),
    "mask-generation": ("ForMaskGeneration",),
    "image-to-text": ("ForImageTextToText",),
    "automatic-speech-recognition": ("ForCTC", "ForSpeechSeq2Seq", "ForTDT"),
    "audio-classification": ("ForAudioClassification",),
}
_FEATURE_TASKS = {"input_ids": "feature-extraction", "pixel_values": "image-feature-extraction"}
_ADAPTER_CLASSES = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "",
}


def choose_task(checkpoint: Checkpoint, chosen: str | None) -> tuple[str, str]:
    """The task to serve, and the class that loads its network. Where the model's files leave the
    task open, the user has to choose."""
    source, architecture = checkpoint.given, _architecture(checkpoint)
    possible, hinted = _possible_tasks(checkpoint, architecture, chosen), _hinted_tasks(checkpoint)
    served = list(possible)
    # Nearly any network gives features, which only a bare one is usually meant for.
    if not chosen and served[:1] in ([], ["feature-extraction"], ["image-feature-extraction"]):
        is_bare = architecture in _class_names("", checkpoint.config)
        if not (served and (is_bare or checkpoint.json("modules.json"))):
            purpose = f" for {' or '.join(hinted)}" if hinted else ""
            problem = (
                f"is a {architecture}{purpose}, and this command has no template for that class"
            )
            features = f". --task {served[0]} may serve its features" if served else ""
            raise Refusal(source, problem + features, _template_for(architecture))
    if chosen and chosen not in possible:
        listed = " or ".join(served) or "nothing"
        raise Refusal(
            source, f"is a {architecture}, which is served for {listed}, not for {chosen}"
        )
    task = chosen or _stated_task(checkpoint, served, hinted) or served[0]
    others = [each for each in hinted if each != task]
    # Only the classes that score or generate text serve several purposes. Many rerankers' cards
    # say text-classification, so any sign of ranking settles it for a class that can rank.
    is_settled = not task.startswith("text-") or (task == "text-ranking" and task in hinted)
    if chosen or is_settled or not others:
        return task, f"AutoModel{possible[task]}"
    choices = " or ".join(f"--task {each}" for each in possible)
    unserved = ", which this command cannot serve with it" * (others[0] not in possible)
    raise ToolError(
        f"'{source.name}' is a {architecture}, but seems to be meant for {others[0]}{unserved}. "
        f"Nothing was written. To say what it should do, add {choices}"
    )


def _architecture(checkpoint: Checkpoint) -> str:
    """An adapter may put another head on its base. A timm model's files name no class."""
    config, adapter = checkpoint.config, checkpoint.given.json("adapter_config.json")
    suffix = _ADAPTER_CLASSES.get(adapter.get("task_type"))
    if config.model_type == "timm_wrapper" and not config.architectures:
        suffix = "ForImageClassification" if config.num_labels else ""
    names = config.architectures if suffix is None else _class_names(suffix, config)
    if suffix is None and (trained := (adapter.get("auto_mapping") or {}).get("base_model_class")):
        names = [trained]
    return str((names or ["model of no stated class"])[0])


def _class_names(suffix: str, config: Any) -> tuple[str, ...]:
    """Those that `AutoModel<suffix>` has for the config. Importing the classes would be slow."""
    import transformers

    auto_class = getattr(transformers, f"AutoModel{suffix}", None)
    names = (
        auto_class._model_mapping._model_mapping.get(config.model_type, ()) if auto_class else ()
    )
    return (names,) if isinstance(names, str) else tuple(names)


def _possible_tasks(
    checkpoint: Checkpoint, architecture: str, chosen: str | None
) -> dict[str, str]:
    """Those that can be served with the model's class, each with the suffix of its loader. The user
    may choose another head of the same family, whose weights must then be in the files."""
    import transformers

    config = checkpoint.config
    library_kind = checkpoint.json("config_sentence_transformers.json").get("model_type")
    if checkpoint.json("modules.json") and library_kind != "CrossEncoder":
        return {"feature-extraction": ""}
    possible = {
        task: suffix
        for task, suffixes in _AUTO_CLASSES.items()
        for suffix in reversed(suffixes)
        if architecture in _class_names(suffix, config)
    }
    for suffix in _AUTO_CLASSES.get(chosen or "", ()):
        if chosen and chosen not in possible and _class_names(suffix, config):
            possible[chosen] = suffix
    takes = getattr(getattr(transformers, architecture, None), "main_input_name", None)
    unsuited = {
        "text-ranking": getattr(config, "num_labels", 1) != 1,
        "zero-shot-classification": getattr(config, "num_labels", 1) == 1,
        "text-generation": any(hasattr(config, f"{each}_config") for each in ("vision", "audio")),
        "image-to-text": not (config.is_encoder_decoder and takes == "pixel_values"),
    }
    possible = {task: suffix for task, suffix in possible.items() if not unsuited.get(task)}
    if hasattr(getattr(transformers, architecture, None), "get_audio_features"):
        is_bare = architecture in _class_names("", config)
        return possible | ({"zero-shot-audio-classification": ""} if is_bare else {})
    has_one_input = not (config.is_encoder_decoder or hasattr(config, "text_config"))
    if has_one_input and takes in _FEATURE_TASKS and _class_names("", config):
        possible[_FEATURE_TASKS[takes]] = ""
    return possible


def _card_task(checkpoint: Checkpoint) -> str:
    from huggingface_hub import metadata_load

    card = checkpoint.given.file("README.md")
    stated = str(((card and metadata_load(card)) or {}).get("pipeline_tag") or "")
    return _CARD_TASKS.get(stated, stated)


def _stated_task(checkpoint: Checkpoint, possible: list[str], hinted: list[str]) -> str | None:
    """That of the model's card, if nothing else speaks for another."""
    stated = _card_task(checkpoint)
    is_own = stated in possible and stated not in _FEATURE_TASKS.values()
    return stated if is_own and hinted == [stated] else None


def _hinted_tasks(checkpoint: Checkpoint) -> list[str]:
    """What the model's card, name and labels say that it is for."""
    source, config = checkpoint.given, checkpoint.config
    title = (Path(source.name).name if source.is_folder else source.name).lower()
    library_kind = checkpoint.json("config_sentence_transformers.json").get("model_type")
    labels = [str(each).lower() for each in (getattr(config, "id2label", None) or {}).values()]
    is_regression = getattr(config, "problem_type", None) == "regression"
    hints = {
        "text-ranking": library_kind == "CrossEncoder" or re.search("rerank|cross-encoder", title),
        "feature-extraction": "embedding" in title,
        "zero-shot-classification": any(each.startswith("entail") for each in labels),
        "text-classification": is_regression and len(labels) == 1,
        (stated := _card_task(checkpoint)): stated,
    }
    return [task for task, is_hinted in hints.items() if is_hinted]


def _template_for(architecture: str) -> str:
    import transformers

    takes = getattr(getattr(transformers, architecture, None), "main_input_name", "input_ids")
    return "text" if takes == "input_ids" else "ragged"
