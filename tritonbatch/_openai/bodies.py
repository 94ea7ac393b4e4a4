"""The fields that each route takes. Any other is refused by name, unless it is null.

A field whose type is one value asks for what happens anyway. The model checks the settings' values.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .replies import ApiError

_MOST_TEXTS, _MOST_PROMPTS = 100_000, 128
_Count = Annotated[int, Field(ge=1)]
_Texts = Annotated[list[str], Field(max_length=_MOST_TEXTS, fail_fast=True)]
_Body = TypeVar("_Body", bound="Fields")


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, sent: Any) -> Any:
        is_object = isinstance(sent, dict)
        return {k: value for k, value in sent.items() if value is not None} if is_object else sent

    @classmethod
    def read(cls: type[_Body], sent: bytes | dict[str, Any]) -> _Body:
        """Takes JSON, or the texts of a form."""
        try:
            if isinstance(sent, bytes):
                return cls.model_validate_json(sent.removeprefix(b"\xef\xbb\xbf"))
            return cls.model_validate(sent, strict=False)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)[-1]) from None


def _refusal(error: Any) -> ApiError:
    if not error["loc"]:
        return ApiError(f"the body is not a JSON object: {error['msg']}")
    is_unknown, is_missing = error["type"] == "extra_forbidden", error["type"] == "missing"
    name = ".".join(map(str, error["loc"][: None if is_unknown or is_missing else 1]))[:80]
    if is_unknown:
        problem = f"got the field '{name}', which this server cannot honour"
        return ApiError(problem, name, code="unsupported_parameter")
    if is_missing:
        return ApiError(f"the field '{name}' is missing", name)
    return ApiError(f"the field '{name}' has {error['input']!r:.80}. {error['msg']}", name)


class Body(Fields):
    model: str
    priority: int | None = None
    user: str = ""  # This only labels a request.


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Settings(Fields):
    """These go to the generator as they came. Those after `response_format` are vLLM's."""

    max_tokens: Any = None
    n: _Count | None = None
    temperature: Any = None
    top_p: Any = None
    seed: Any = None
    stop: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    response_format: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    min_tokens: Any = None
    ignore_eos: Any = None
    stop_token_ids: Any = None
    include_stop_str_in_output: Any = None
    skip_special_tokens: Any = None
    structured_outputs: Any = None
    num_beams: Any = None
    language: Any = None


class Generation(Body, Settings):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = ""
    prompt_cache_key: str = ""


class Message(Fields):
    """The chat template decides what the model sees of it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Any = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    metadata: dict[str, str] = {}  # These two only label a request.
    safety_identifier: str = ""


class Completion(Generation):
    prompt: (
        str | Annotated[list[str], Field(min_length=1, max_length=_MOST_PROMPTS, fail_fast=True)]
    )
    max_tokens: Any = 16  # This route's default is part of OpenAI's API.
    best_of: int | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    suffix: Literal[""] = ""


class Embedding(Body):
    input: str | Annotated[list[Any], Field(min_length=1, max_length=_MOST_TEXTS)]
    dimensions: _Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None


class Document(Fields):
    text: str


class Rerank(Fields):
    """vLLM's form has `documents`, and TEI's has `texts`."""

    model: str | None = None
    priority: int | None = None
    user: str = ""
    query: str
    documents: (
        Annotated[list[str | Document], Field(max_length=_MOST_TEXTS, fail_fast=True)] | None
    ) = None
    texts: _Texts | None = None
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    truncate: Literal[True] = True


class Translation(Body):
    file: bytes
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None


class Transcription(Translation):
    language: str = ""
    timestamp_granularities: list[Literal["segment"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False
