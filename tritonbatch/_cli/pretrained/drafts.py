"""Chooses the template for a model's task, and fills it in.

Whatever comes from the model's files goes into the code as a number or through `_literal`.
"""

import importlib.util
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ..._errors import ToolError
from ..._pipelines.tasks import TASKS as PIPELINE_TASKS
from .checkpoint import Checkpoint
from .sentence_models import embedder, reranker
from .source import Refusal, Source
from .tasks import choose_task

_TEMPLATES = Path(__file__).parent / "templates"
_LONGEST_QUESTION_WINDOW = 384


class Draft(NamedTuple):
    """
    Attributes:
        files: The text of each, by its path within the model's folder.
        copies: Each source that is to be copied in, by the path that it gets.
    """

    task: str
    files: dict[str, str]
    copies: dict[str, Source]


def make_draft(
    name: str, revision: str | None, task: str | None, dtype: str | None, copies_weights: bool
) -> Draft:
    if not importlib.util.find_spec("transformers"):
        raise ToolError("--from needs transformers. Run: pip install transformers")
    source = Source(name)
    try:
        checkpoint = Checkpoint.open(source := Source.find(name, revision))
        task, auto_class = choose_task(checkpoint, task)
        kind, values = _kind_and_values(checkpoint, task, auto_class)
    except ToolError:
        raise
    except ImportError as error:
        raise ToolError(f"'{name}' needs a package that is missing: {_gist(error)}") from None
    except Exception as error:  # transformers raises many kinds for files that it cannot use.
        problem = "has files that" if source.is_folder else "was not found, or its files"
        cause = f"{type(error).__name__}: {_gist(error)}"
        raise Refusal(source, f"{problem} cannot be read ({cause})") from None
    stored = str(getattr(checkpoint.config, "dtype", None))
    values = {"auto_class": auto_class} | values
    values |= {
        "task": task,
        "checkpoint": checkpoint,
        "copies_weights": copies_weights,
        "lowering": None if dtype == "fp32" else dtype,
        "is_half": dtype in (None, "bf16", "fp16") and "16" in stored,
    }
    templates = _environment()
    files = {
        path: templates.get_template(f"{kind}/{Path(path).name}.jinja").render(values)
        for path in ("config.pbtxt", "1/model.py", "samples.jsonl")
    }
    sources = {"1/weights": checkpoint.base, "1/adapter": checkpoint.adapter}
    return Draft(task, files, {k: each for k, each in sources.items() if each and copies_weights})


def _gist(error: Exception) -> str:
    return re.sub(r"\s+", " ", str(error)).strip()[:300]


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    return json.dumps(value) if str(value).isascii() else repr(value)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = _literal
    environment.globals["samples"] = json.loads((_TEMPLATES / "samples.json").read_bytes())
    return environment


def _kind_and_values(checkpoint: Checkpoint, task: str, auto_class: str) -> tuple[str, Any]:
    """It also loads all that the written model will, so that a fault shows now."""
    import transformers

    source, config = checkpoint.given, checkpoint.config
    if task == "feature-extraction" and checkpoint.json("modules.json"):
        return "embedder", embedder(checkpoint)
    if task in ("text-ranking", "text-classification"):
        is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if is_decoder and config.pad_token_id is None:
            raise Refusal(source, "cannot take a batch without a pad_token_id in its config.json")
    if task == "text-ranking":
        return "reranker", reranker(checkpoint)
    if task == "text-classification":
        return "text_classifier", {"max_length": checkpoint.max_length(auto_class)} | _scores(
            config
        )
    if task == "token-classification":
        return "token_classifier", {"max_length": checkpoint.max_length(auto_class)}
    if task == "question-answering":
        if checkpoint.tokenizer.padding_side == "left":
            raise Refusal(source, "takes the document before the question")
        most = min(checkpoint.max_length(auto_class), _LONGEST_QUESTION_WINDOW)
        return "answerer", {"max_length": most}
    checkpoint.load(auto_class, not task.endswith(("feature-extraction", "image-to-text")))
    if task == "image-classification":
        checkpoint.base.load(transformers.AutoImageProcessor)
        return "image_classifier", _scores(config)
    is_whisper = config.model_type == "whisper" and task == "automatic-speech-recognition"
    if task not in PIPELINE_TASKS or PIPELINE_TASKS[task].takes == "text" or is_whisper:
        checkpoint.require_tokenizer()
    if task == "text-generation":
        return "generator", {}
    if task == "image-to-text" or is_whisper:
        loader = transformers.AutoProcessor if is_whisper else transformers.AutoImageProcessor
        checkpoint.base.load(loader)
        return "transcriber" if is_whisper else "image_reader", {}
    if checkpoint.changes_config:
        problem = (
            "is an adapter that changes its base's head or config, which a pipeline cannot load"
        )
        raise Refusal(source, f"{problem}. Save the result of merge_and_unload() first")
    options = {"revision": checkpoint.base.revision, "trust_remote_code": False, "device": "cpu"}
    pipeline = transformers.pipeline(task, checkpoint.base.name, **options)
    mask = pipeline.tokenizer.mask_token if task == "fill-mask" else ""
    return "pipeline", {"described": PIPELINE_TASKS[task], "mask": mask}


def _scores(config: Any) -> dict[str, str]:
    usual = ".softmax(-1)" if config.num_labels > 1 else ".sigmoid()"
    scores = {"multi_label_classification": ".sigmoid()", "regression": ""}
    return {"scoring": scores.get(config.problem_type, usual)}
