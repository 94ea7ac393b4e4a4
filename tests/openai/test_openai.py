"""OpenAI's own client, and LangChain's, against `serve --openai-port` with real models."""

import argparse
import base64
import http.client
import io
import json
import re
import shlex
import subprocess
import typing

import numpy as np
import openai
import pydantic
import pytest
import soundfile
import urllib3
import yaml
from harness import ROOT, until
from openai import types
from openai.types import audio
from pages import OPENAI_PAGE, code_blocks, run_script
from sentence_transformers import CrossEncoder, SentenceTransformer

from tritonbatch._cli.main import _COMMANDS
from tritonbatch._openai import bodies
from tritonbatch.client import Client

# The client says so of the routes for completions and for translations.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = ["Paris is the capital of France.", "Hi", "The ship left Lisbon late. " * 3]
SPEECH = soundfile.read(ROOT / "tests" / "data" / "speech.flac", dtype="float32")[0]


class Place(pydantic.BaseModel):
    """Looks a place up."""

    city: typing.Annotated[str, pydantic.Field(max_length=12)]
    is_capital: bool


def valid(reply):
    """The client builds its objects without a check of their types, so this makes that check."""
    return type(reply).model_validate(reply.to_dict(warnings=False))


def post(url, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reply = urllib3.request("POST", url, body=data, headers=headers | {"Connection": "close"})
    return reply.status, reply.json()


def metric(service, name, **labels):
    text = urllib3.request("GET", service.metrics, headers={"Connection": "close"}).data.decode()
    lines = re.findall(rf"(?m)^tritonbatch_{name}{{(.*)}} (\S+)", text)
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    return sum(float(value) for found, value in lines if all(each in found for each in wanted))


def test_models_are_named_after_their_folders(service):
    names = [valid(each).id for each in service.client.models.list()]
    assert names == ["chat", "embed", "rerank", "whisper"]
    assert service.client.models.retrieve("chat").id == "chat"


def test_a_chat_and_its_stream_agree(service):
    create = service.client.chat.completions.create
    request = {"model": "chat", "messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    whole = valid(create(**request, max_completion_tokens=40))
    (choice,) = whole.choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert whole.usage.completion_tokens == len(choice.logprobs.content)
    assert whole.usage.total_tokens == whole.usage.completion_tokens + 37
    first = choice.logprobs.content[0]
    assert [each.token for each in first.top_logprobs][:1] == [first.token] == ["The"]
    assert (len(first.top_logprobs), bytes(first.bytes)) == (2, b"The")
    *chunks, last = map(
        valid, create(**request, stream=True, stream_options={"include_usage": True})
    )
    deltas = [each.choices[0].delta for each in chunks]
    assert "".join(each.content for each in deltas) == choice.message.content
    assert [each.choices[0].finish_reason for each in chunks[-2:]] == [None, "stop"]
    assert (deltas[0].role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_the_client_s_helper_joins_a_stream_of_several_choices(service):
    request = {"model": "chat", "messages": QUESTION, "n": 2, "logprobs": True, "stop": " of"}
    with service.client.chat.completions.stream(**request, top_p=0) as stream:
        choices = stream.get_final_completion().choices
    assert [len(each.logprobs.content) for each in choices] == [3, 3]
    assert [each.message.content for each in choices] == ["The capital"] * 2


def test_completions_for_several_prompts_and_choices(service):
    request = {"model": "chat", "prompt": ["One, two,", "A, B,"], "n": 2, "max_tokens": 4}
    request |= {"temperature": 1.5, "seed": 1, "echo": True}
    whole = valid(service.client.completions.create(**request))
    assert [each.index for each in whole.choices] == [0, 1, 2, 3]
    assert [each.text[:2] for each in whole.choices] == ["On", "On", "A,", "A,"]
    assert (len({each.text for each in whole.choices}), whole.usage.completion_tokens) == (4, 16)
    texts = [""] * 4
    for chunk in service.client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in whole.choices]
    plain = service.client.completions.create(model="chat", prompt="One, two,", logprobs=1)
    (choice,) = valid(plain).choices
    assert ("".join(choice.logprobs.tokens), choice.finish_reason) == (choice.text, "length")
    assert choice.logprobs.text_offset[:2] == [0, len(choice.logprobs.tokens[0])]


def test_a_schema_and_a_tool_with_its_answer(service):
    chats = service.client.chat.completions
    parsed = chats.parse(model="chat", messages=QUESTION, response_format=Place)
    assert parsed.choices[0].message.parsed.city == "Paris"
    request = {"model": "chat", "tools": [openai.pydantic_function_tool(Place)]}
    (choice,) = valid(chats.create(**request, messages=QUESTION, tool_choice="required")).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    with chats.stream(**request, messages=QUESTION, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Place.model_validate_json(call.function.arguments)
    answer = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
    after = chats.create(**request, messages=[*QUESTION, choice.message, answer], max_tokens=3)
    assert after.choices[0].message.content


def test_embeddings(service):
    create, peer = (
        service.client.embeddings.create,
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"),
    )
    expected = peer.encode(TEXTS)
    many = create(model="embed", input=TEXTS * 30)
    np.testing.assert_allclose([each.embedding for each in many.data], [*expected] * 30, atol=2e-5)
    assert many.usage.prompt_tokens == 30 * sum(map(len, peer.tokenizer(TEXTS).input_ids))
    short = valid(create(model="embed", input=TEXTS[0], dimensions=8, encoding_format="float"))
    kept = expected[0, :8]
    np.testing.assert_allclose(short.data[0].embedding, kept / np.linalg.norm(kept), atol=2e-4)
    packed = create(model="embed", input=TEXTS[1], encoding_format="base64").data[0].embedding
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(packed), "<f4"), expected[1], atol=2e-5
    )


def test_reranking_in_both_forms(service):
    query, root = "Where is Paris?", service.url.removesuffix("/v1")
    peer = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").rank(query, TEXTS[::-1])
    expected = [(each["corpus_id"], pytest.approx(each["score"], abs=1e-3)) for each in peer]
    body = {"model": "rerank", "query": query, "documents": TEXTS[::-1], "top_n": 2}
    results = post(f"{root}/v1/rerank", body)[1]["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == expected[:2]
    assert results[0]["document"] == {"text": TEXTS[0]}
    ranks = post(f"{root}/rerank", {"query": query, "texts": TEXTS[::-1]})[1]
    assert [(each["index"], each["score"]) for each in ranks] == expected
    (chance, *_) = post(f"{root}/rerank", body | {"raw_scores": False})[1]["results"]
    assert chance["relevance_score"] == pytest.approx(1 / (1 + np.exp(-ranks[0]["score"])))
    assert post(f"{root}/rerank", {"query": query, "texts": []}) == (200, [])


def recording(*parts):
    file = io.BytesIO()
    soundfile.write(file, np.concatenate(parts), 16000, format="FLAC")
    return "speech.flac", file.getvalue()


def test_transcripts_have_times_across_windows(service):
    create, seconds = service.client.audio.transcriptions.create, len(SPEECH) / 16000
    long = recording(SPEECH, np.zeros(62 * 16000 - len(SPEECH)), SPEECH)
    found = valid(create(model="whisper", file=long, response_format="verbose_json"))
    assert (found.language, found.duration) == ("english", pytest.approx(62 + seconds, abs=0.01))
    assert "".join(each.text for each in found.segments).strip() == found.text
    assert found.text.count("Good morning") == 2
    assert (found.segments[0].start, found.segments[-1].end) == pytest.approx(
        (0, 62 + seconds), abs=1
    )
    assert all(each.end < seconds + 1 or each.start > 59 for each in found.segments)
    assert all(-1 < each.avg_logprob < 0 for each in found.segments)
    short = recording(SPEECH)
    srt, vtt = (create(model="whisper", file=short, response_format=f) for f in ("srt", "vtt"))
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning", srt)
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> 00:00:0\d\.\d{3}\nGood morning", vtt)
    assert (
        "Good morning" in service.client.audio.translations.create(model="whisper", file=short).text
    )
    plain = create(model="whisper", file=short, language="en", temperature=0).text
    assert [*create(model="whisper", file=short, stream=True)][-1].text == plain
    assert create(model="whisper", file=short, prompt="good evening the bus is late").text != plain


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "../chat"}, 404, "model"),
        ({"model": "embed"}, 400, "model"),
        ({"temperature": -1}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"store": True}, 400, "store"),
        ({"messages": [QUESTION[0] | {"audio": {"id": "a"}}]}, 400, "messages.0.audio"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            400,
            "response_format",
        ),
    ],
)
def test_a_refusal_has_its_status_and_names_its_field(service, changes, status, param, stream):
    request = {"model": "chat", "messages": QUESTION, "stream": stream} | changes
    with pytest.raises(openai.APIStatusError) as raised:
        service.client.chat.completions.create(**request)
    error = raised.value
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error")


def test_other_bad_requests(service):
    for path, body, status, words in [
        ("embeddings", b"{", 400, "not a JSON object"),
        ("embeddings", {"model": "embed"}, 400, "'input' is missing"),
        ("embeddings", {"model": "embed", "input": [[1, 2]]}, 400, "check_embedding_ctx_length"),
        ("embeddings", {"model": "embed", "input": "a", "dimensions": 385}, 400, "at most 384"),
        ("audio/transcriptions", {"model": "whisper"}, 400, "is missing"),
        ("images/generations", {}, 404, "Not Found"),
    ]:
        found, reply = post(f"{service.url}/{path}", body)
        assert (found, words in reply["error"]["message"]) == (status, True), reply
    create = service.client.audio.transcriptions.create
    with pytest.raises(openai.BadRequestError, match="input 'audio'"):
        create(model="whisper", file=("a.wav", b"/dev/zero"))
    with pytest.raises(openai.BadRequestError, match="timestamp_granularities"):
        create(model="whisper", file=recording(SPEECH), timestamp_granularities=["word"])


@pytest.mark.parametrize(
    ("theirs", "ours", "refused"),
    [
        (
            types.chat.completion_create_params.CompletionCreateParamsStreaming,
            bodies.Chat,
            "audio function_call functions moderation prediction prompt_cache_options "
            "reasoning_effort verbosity web_search_options",
        ),
        (types.completion_create_params.CompletionCreateParamsStreaming, bodies.Completion, ""),
        (types.EmbeddingCreateParams, bodies.Embedding, ""),
        (
            audio.transcription_create_params.TranscriptionCreateParamsStreaming,
            bodies.Transcription,
            "include keywords known_speaker_names known_speaker_references languages",
        ),
        (audio.TranslationCreateParams, bodies.Translation, ""),
    ],
)
def test_each_field_of_the_client_s_is_taken_or_known_to_be_refused(theirs, ours, refused):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() == set(refused.split())


def test_priority_reaches_the_scheduler(service):
    def urgent_and_bulk():
        return [metric(service, "answers_total", model="embed", level=n) for n in (1, 3)]

    before, body = urgent_and_bulk(), {"model": "embed", "input": "a"}
    for changes, headers in [
        ({"priority": 1}, {}),
        ({"priority": -5}, {"X-Priority": "3"}),
        ({}, {"X-Priority": "3"}),
        ({}, {"Priority": "99"}),
        ({}, {"Priority": "3"}),
        ({}, {"Priority": "u=1, i"}),
    ]:
        assert post(f"{service.url}/embeddings", body | changes, **headers)[0] == 200
    until(lambda: urgent_and_bulk() == [before[0] + 2, before[1] + 3])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_cancels_its_request(service, stream):
    def cancelled():
        return metric(service, "refusals_total", model="chat", code="CANCELLED")

    before, started = cancelled(), metric(service, "input_tokens_total", model="chat")
    body = {
        "model": "chat",
        "prompt": "A",
        "max_tokens": 8000,
        "ignore_eos": True,
        "stream": stream,
    }
    connection = http.client.HTTPConnection(urllib3.util.parse_url(service.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body))
    until(lambda: metric(service, "input_tokens_total", model="chat") > started)
    connection.close()
    until(lambda: cancelled() == before + 1)


def test_by_itself_with_keys_and_a_size_limit(service):
    def cached_tokens(key, **fields):
        """Those that the request finds in the prefix cache."""
        names = ("cached_tokens_total", "output_tokens_total")
        before = [metric(service, name, model="chat") for name in names]
        body = {"model": "chat", "prompt": "A secret. " * 20, "max_tokens": 1} | fields
        assert post(f"{url}/completions", body, Authorization=f"Bearer {key}")[0] == 200
        until(lambda: metric(service, names[1], model="chat") > before[1])
        return metric(service, names[0], model="chat") - before[0]

    flags = ["--api-key=ann", "--api-key=bob", "--max-body-mib=1", "--openai-port=0"]
    with service.run("openai", "--url", service.grpc, *flags) as (url,):
        for headers in ({}, {"Authorization": "Bearer an"}, {"Authorization": "Basic ann"}):
            status, reply = post(f"{url}/embeddings", {}, **headers)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
        assert urllib3.request("GET", url.replace("/v1", "/health")).status == 200
        assert [cached_tokens(key) for key in ("ann", "ann", "bob")] == [0, 48, 0]
        assert [cached_tokens(key, cache_salt="s") for key in ("ann", "bob", "bob")] == [0, 0, 48]
        for body in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
            headers = {"Authorization": "Bearer ann"}
            assert (
                urllib3.request("POST", f"{url}/embeddings", body=body, headers=headers).status
                == 413
            )


def test_langchain(service, request):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    place = {"base_url": service.url, "api_key": "none", "http_client": openai.DefaultHttpxClient()}
    request.addfinalizer(place["http_client"].close)
    chat = ChatOpenAI(model="chat", max_tokens=40, **place)
    assert "Paris" in "".join(each.content for each in chat.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Place, method=method).invoke(QUESTION), Place)
    embedder = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **place)
    with Client(service.grpc, "embed") as client:
        expected = client.infer({"text": TEXTS})["embedding"]
    np.testing.assert_allclose(embedder.embed_documents(TEXTS), expected, atol=1e-5)


def test_the_compose_file_starts_it_with_flags_that_it_has():
    services = yaml.safe_load((ROOT / "configs/deploy/compose.yaml").read_text())["services"]
    _COMMANDS["openai"].configure(parser := argparse.ArgumentParser())
    options = parser.parse_args(services["openai"]["command"][2:])
    assert services["openai"]["ports"] == [f"8080:{options.openai_port}"]
    assert "ports" not in services[urllib3.util.parse_url(options.url).host]


def test_the_manual_s_examples(service):
    """The service has the very models that the page writes."""
    for kind, _, code in code_blocks(OPENAI_PAGE):
        code = code.replace("127.0.0.1:8080", urllib3.util.parse_url(service.url).netloc)
        if kind == "python":
            run_script(code, OPENAI_PAGE)
        for words in map(shlex.split, code.splitlines() * (kind == "sh")):
            if words[0] == "curl":
                subprocess.run(words, check=True)
            elif words[1] == "new":
                assert service.models[words[2].removeprefix("models/")] == words[4]
