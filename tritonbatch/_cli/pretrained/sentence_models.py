"""The template values for an embedder or a reranker, from the files of sentence-transformers."""

from typing import Any

from .checkpoint import Checkpoint
from .source import Refusal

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
_HAS_TEMPLATE = "puts its texts into a chat template, which would change its answers"


def reranker(checkpoint: Checkpoint) -> dict[str, Any]:
    source, config = checkpoint.given, checkpoint.config
    settings = _settings(checkpoint, "sequence-classification")
    modules = checkpoint.json("modules.json")
    if len(modules) > 1 or settings.get("do_lower_case"):
        raise Refusal(source, "is a reranker with further modules or with do_lower_case")
    if not modules and checkpoint.tokenizer.chat_template:
        raise Refusal(source, _HAS_TEMPLATE)
    listed = checkpoint.json("config_sentence_transformers.json")
    if (listed.get("prompts") or {}).get(listed.get("default_prompt_name")):
        raise Refusal(source, "is a reranker with a prompt")
    activation = (
        listed.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    auto_class, stated = "AutoModelForSequenceClassification", settings.get("max_seq_length")
    return {
        "max_length": checkpoint.max_length(auto_class, stated),
        "activation": _activation(checkpoint, activation or "Sigmoid"),
    }


def embedder(checkpoint: Checkpoint) -> dict[str, Any]:
    source, config, modules = checkpoint.given, checkpoint.config, checkpoint.json("modules.json")
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    is_known = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_known or modules[0]["path"]:
        raise Refusal(source, f"has the modules {kinds}, which are not an embedder's usual ones")
    settings = _settings(checkpoint, "feature-extraction")
    pooling = checkpoint.json(f"{modules[1]['path']}/config.json")
    modes = pooling.get("pooling_mode") or [
        mode for mode, (flag, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    parts = [_POOLINGS[each][1] for each in ([modes] if isinstance(modes, str) else modes)]
    # A layer that only normalizes has no values.
    layers = [
        _dense(checkpoint, module["path"]) if kind == "Dense" else {}
        for kind, module in zip(kinds[2:], modules[2:], strict=True)
    ]
    size = [len(parts) * config.hidden_size, *(each["size"] for each in layers if each)][-1]
    listed = checkpoint.json("config_sentence_transformers.json")
    prompts = listed.get("prompts") or {}
    if any(prompts.values()) and not pooling.get("include_prompt", True):
        raise Refusal(source, "leaves its prompt out of the pooling")
    prompts = {"": prompts.get(listed.get("default_prompt_name")), **prompts}
    lowers_case = bool(settings.get("do_lower_case"))
    is_t5 = config.is_encoder_decoder or "T5" in str(config.architectures)
    auto_class = "AutoModelForTextEncoding" if is_t5 else "AutoModel"
    return {
        "auto_class": auto_class,
        "max_length": checkpoint.max_length(auto_class, settings.get("max_seq_length")),
        "pooling": parts[0] if len(parts) == 1 else f"torch.cat([{', '.join(parts)}], 1)",
        "layers": layers,
        "size": min(size, int(listed.get("truncate_dim") or size)),
        "is_truncated": bool(listed.get("truncate_dim")),
        "lowers_case": lowers_case,
        "prompts": {name: text or "" for name, text in prompts.items()}
        if any(prompts.values()) or lowers_case
        else {},
    }


def _dense(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    dense, file = checkpoint.json(f"{folder}/config.json"), f"{folder}/model.safetensors"
    if dense.get("use_residual"):
        raise Refusal(checkpoint.given, "has a dense layer with a shortcut")
    holder = checkpoint.holder_of(f"{folder}/config.json")
    return {
        "holder": holder,
        "file": file if holder.file(file) else f"{folder}/pytorch_model.bin",
        "activation": _activation(checkpoint, dense["activation_function"]),
        "size": int(dense["out_features"]),
    }


def _settings(checkpoint: Checkpoint, task: str) -> dict[str, Any]:
    """It refuses any that the templates do not follow."""
    source = checkpoint.given
    settings: dict[str, Any] = next(filter(None, map(checkpoint.json, _SETTINGS_FILES)), {})
    if unknown := [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]:
        raise Refusal(source, f"has {' and '.join(unknown)}, which would change its answers")
    modalities = settings.get("modality_config", {})
    if "message" in modalities:
        raise Refusal(source, _HAS_TEMPLATE)
    method = modalities.get("text", {}).get("method", "forward")
    if (settings.get("transformer_task", task), method) != (task, "forward"):
        found = f"{settings.get('transformer_task', task)} by {method}()"
        raise Refusal(source, f"runs its network for {found}, expected {task} by forward()")
    return settings


def _activation(checkpoint: Checkpoint, path: str) -> str:
    if (kind := path.rpartition(".")[2]) not in _ACTIVATIONS:
        problem = f"has the activation {path!r}, expected one of {list(_ACTIVATIONS)}"
        raise Refusal(checkpoint.given, problem)
    return _ACTIVATIONS[kind]
