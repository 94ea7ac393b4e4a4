"""JSON schemas, other grammars, and tools."""

import copy
import json
import re
import threading

import generators
import jsonschema
import pytest
from generators import TOKENIZER, ask, generated, network, text_of, write_generator
from harness import failed

from tritonbatch._errors import RequestError
from tritonbatch._generation.chats import ChatTemplate
from tritonbatch._generation.grammars import Grammars
from tritonbatch._generation.settings import Settings
from tritonbatch._generation.tools import CallReader, Tools
from tritonbatch.testing import LocalModel

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "is_warm": {"type": "boolean"}},
    "required": ["city", "is_warm"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "maxLength": 5}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
QUESTION = [{"role": "user", "content": "Hi"}]
# Templates that know tools. The first writes a call as JSON within tags, and the second does not.
LISTING = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
TURNS = (
    "{%% for m in messages %%}[{{ m.role }}]{{ m.content }}{%% for call in m.tool_calls %%}"
    "<call>%s</call>{%% endfor %%}{%% endfor %%}{{ '[assistant]' if add_generation_prompt }}"
)
TAGGED = LISTING + TURNS % "{{ call.function | tojson }}"
NAMED = LISTING + TURNS % "{{ call.function.name }}={{ call.function.arguments | tojson }}"


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    net = network("llama", max_position_embeddings=900)
    with LocalModel(write_generator(tmp_path_factory.mktemp("grammar") / "m", net)) as model:
        model.net = net
        yield model


def chat(messages=QUESTION, **settings):
    settings = json.dumps({"max_tokens": 150} | settings)
    return {"messages": [json.dumps(messages)], "sampling_parameters": [settings]}


def test_every_text_fits_its_own_grammar_beside_others(model):
    sampling = {"temperature": 1, "max_tokens": 150}
    requests = [ask("Hi", **with_schema(PLACE), **sampling, seed=n, n=2) for n in range(4)]
    requests += [
        ask("Hi", structured_outputs={"regex": r"\d{3}-[a-f]"}, **sampling, min_tokens=9),
        ask("Hi", structured_outputs={"choice": ['a "b"', "é"]}, **sampling, ignore_eos=True),
        ask(
            "Hi", response_format={"type": "json_object"}, logit_bias={TOKENIZER.encode("}")[0]: 99}
        ),
        ask("Hi", response_format={"type": "text"}),
    ]
    *places, digits, choice, any_object, plain = model.execute(requests)
    for text in (text for each in places for text in each["text_output"]):
        jsonschema.validate(json.loads(text), PLACE)
    assert re.fullmatch(r"\d{3}-[a-f]", text_of(digits))
    assert (text_of(choice) in ('a "b"', "é"), text_of(any_object)) == (True, "{}")
    assert text_of(plain) == generated(model.net, "Hi")
    assert model.infer(requests[1])["text_output"].tolist() == places[1]["text_output"].tolist()


def test_a_bad_grammar_is_named_and_costs_no_other_request(model):
    many = {"properties": {f"key{n}": {"type": "string"} for n in range(9000)}}
    cases = [
        (with_schema(many), "expected at most 131072"),
        (with_schema({"type": "wide"}), "'response_format' cannot be followed"),
        (with_schema({"$ref": "file:///nothing.json"}), "cannot be followed"),
        ({"response_format": {"type": "yaml"}}, "'response_format' is"),
        ({"response_format": {"type": "json_schema", "json_schema": PLACE}}, "under json_schema"),
        ({"response_format": {"type": "json_object", "schema": PLACE}}, "expected only the type"),
        ({"structured_outputs": {"regex": "("}}, "'structured_outputs' cannot be followed"),
        ({"structured_outputs": {"structural_tag": "a"}}, "expected one of the keys"),
        (with_schema(PLACE) | {"num_beams": 2}, "with 2 beams"),
        ({"tools": TOOLS}, "without the input 'messages'"),
        ({"tools": [{"type": "custom"}]}, "tool 0 is"),
        ({"tool_choice": "required"}, "'tool_choice' is 'required'"),
    ]
    *errors, plain = model.execute([*(ask("Hi", **each) for each, _ in cases), ask("Hi")])
    for error, (_, words) in zip(errors, cases, strict=True):
        failed(error, "INVALID_ARG", words)
    assert text_of(plain) == generated(model.net, "Hi")


def test_a_long_chain_of_references_does_not_overflow_the_stack(model):
    chain = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"2000": {}}}
    assert text_of(model.infer(ask("Hi", **with_schema(schema)))).startswith("[")


def test_compiling_holds_up_no_other_request(model, monkeypatch):
    """The grammar is finished only once another row has taken its last step."""
    compiled, other_is_done, predict = (
        Grammars._compiled,
        threading.Event(),
        model.model._runner.step,
    )

    def slow(*arguments):
        assert other_is_done.wait(30)
        return compiled(*arguments)

    def watched(rows):
        outputs = predict(rows)
        if any(outputs["done"]):
            other_is_done.set()
        return outputs

    monkeypatch.setattr(Grammars, "_compiled", slow)
    monkeypatch.setattr(model.model._runner, "step", watched)
    found = model.execute([ask("Hi", **with_schema({"const": 7})), ask("Hi")])
    assert list(map(text_of, found)) == ["7", generated(model.net, "Hi")]


def test_a_call_that_is_required_or_named_fits_its_schema(model):
    named = {"type": "function", "function": {"name": "weather"}}
    choices = [named, *["required"] * 6]
    requests = [
        chat(tools=TOOLS, tool_choice=each, temperature=2, seed=n)
        | {"return_finish_reason": [True]}
        for n, each in enumerate(choices)
    ]
    names = []
    for answer in model.execute(requests):
        (call,) = json.loads(answer["tool_calls"].item())
        assert (text_of(answer), answer["finish_reason"].item()) == ("", b"tool_calls")
        schema = PLACE if call["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call["arguments"]), schema)
        names.append(call["name"])
    assert (names[0], set(names)) == ("weather", {"weather", "time"})
    unused = model.infer(chat(tools=TOOLS, tool_choice="none", max_tokens=12))
    assert text_of(unused) == generated(model.net, "[user]Hi[assistant]")


def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(model):
    settings = {"tools": TOOLS[1:], "temperature": 3} | with_schema({"const": [1]})
    answers = model.execute([chat(**settings, seed=n) for n in range(12)])
    found = {(text_of(each), each["tool_calls"].item()) for each in answers}
    assert found == {("[1]", b"[]"), ("", b'[{"name": "time", "arguments": "{}"}]')}


def template(text, **attributes):
    tokenizer = copy.copy(TOKENIZER)
    vars(tokenizer).update(chat_template=text, **attributes)
    return ChatTemplate(tokenizer, None), tokenizer


def test_any_template_shows_the_tools_and_the_earlier_calls():
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"a": 1}'}}
    history = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "content": "noon", "tool_call_id": "1"})
    tools, spelt = Tools.read(Settings(tools=TOOLS)), '{"name": "time", "arguments": {"a": 1}}'
    own = f"weather;time;[user]Hi[assistant]<call>{spelt}</call>[tool]noon[assistant]"
    assert template(TAGGED)[0].render(history, tools) == own
    plain = template(generators.CHAT)[0].render(history, tools)
    assert json.dumps(TOOLS[0]["function"]) in plain
    assert plain.endswith(f"Hi[assistant]{spelt}[tool]noon[assistant]")


CALL = '{"name": "time", "arguments": {"a": "}"}}'
READ = [{"name": "time", "arguments": '{"a": "}"}'}]


@pytest.mark.parametrize(
    ("reply", "early", "text", "calls"),
    [
        (f"Wait.\n<call>\n{CALL}</call><call>{CALL}</call>", "Wait.", "Wait.", READ * 2),
        (CALL.replace("arguments", "parameters"), "", "", READ),
        ("a < b, {c} <cal", "a < b, {c}", "a < b, {c} <cal", []),
        ('See {"name": "Ada"} here', "See", 'See {"name": "Ada"} here', []),
        (CALL.replace('"}"', "1e999"), "", "", [{"name": "time", "arguments": '{"a": 1e999}'}]),
        (CALL[:-3], "", CALL[:-3], []),
    ],
)
def test_calls_are_told_from_text_as_it_streams(reply, early, text, calls):
    chats, tokenizer = template(TAGGED)
    reader = CallReader(Tools.read(Settings(tools=TOOLS)), chats.call_opening(), tokenizer)
    streamed = "".join(map(reader.add, reply))
    rest, found = reader.finish([], [])
    assert (streamed, streamed + rest, found) == (early, text, calls)


def test_calls_in_another_form_are_read_by_the_tokenizer_or_refused():
    with pytest.raises(RequestError, match="calls are not JSON"):
        template(NAMED)[0].call_opening()
    function = {"function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"<call>(?P<name>\w+)=", "close": "</call>", "repeats": True}
    fields = {"tool_calls": calls | {"content": "json", "transform": function}}
    form = {"start_anchor": "[assistant]", "fields": fields | {"content": {"content": "text"}}}
    chats, tokenizer = template(NAMED, response_template=form)
    reader = CallReader(Tools.read(Settings(tools=TOOLS)), chats.call_opening(), tokenizer)
    reply = 'Wait.<call>time={"a": "}"}</call>'
    assert reader.add(reply) == ""
    assert reader.finish(TOKENIZER.encode("[assistant]"), TOKENIZER.encode(reply)) == (
        "Wait.",
        READ,
    )
