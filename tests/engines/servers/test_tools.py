"""Tools on servers: a real llama-server and Ollama, and stand-ins for the ways in which others send calls."""

import json
import math

import jsonschema
import pytest

import nbkit
from nbkit import NbkitError
from tests.support import reference as expected
from tests.support.http_stand_ins import Relay, Scripted, StandIn, chunk
from tests.support.real_servers import llama_server_for, ollama_for
from tests.support.reference import SMOL
from tests.support.templates import byte_tokenizer, templates

pytestmark = pytest.mark.heavy
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "The weather.", "parameters": CITY}, {"name": "now"}]
OLLAMA_TEMPLATE = """{{ if .Tools }}<|im_start|>system
{{ range .Tools }}{{ .Function.Name }} {{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


def asking(city):
    """A small model calls a tool only after it has seen that done."""
    messages = []
    for number, other in enumerate(("Rome", "Paris", "Lima")):
        call = {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": other}},
        }
        messages += [{"role": "user", "content": f"Weather in {other}"}, {"role": "assistant", "tool_calls": [call]}]
    return [*messages, {"role": "user", "content": f"Weather in {city}"}]


def calls_of(gen):
    return [(call.name, call.arguments, call.problem) for call in gen.tool_calls]


def assert_raw_logprobs(gen, reference, tokenizer):
    ids = tokenizer.encode(gen.prompt)
    rows = expected.rows(reference, ids + (own := tokenizer.encode(gen.text)))[len(ids) - 1 :]
    assert [token.logprob for token in gen.tokens] == pytest.approx(rows[range(len(own)), own].tolist(), abs=0.05)


@pytest.fixture(scope="module")
def gguf():
    return nbkit.convert(SMOL, "llama_cpp", "f32")


def with_template(folder, gguf, name):
    (folder / "template").write_text(templates()[name])
    return llama_server_for(folder, "-m", gguf, "-c", 2048, "--jinja", "--chat-template-file", folder / "template")


@pytest.fixture(scope="module")
def qwen_server(gguf, tmp_path_factory):
    with with_template(tmp_path_factory.mktemp("qwen"), gguf, "Qwen-Qwen2.5-7B-Instruct") as url:
        yield url


def assert_calls_and_reads_the_result(llm, reference, tokenizer):
    gen = llm.generate(chat := asking("Oslo"), tools=TOOLS, temperature=0, max_tokens=40)
    assert (calls_of(gen), gen.answer) == ([("weather", {"city": "Oslo"}, None)], "")
    assert_raw_logprobs(gen, reference, tokenizer)
    chat += [gen.message, gen.tool_calls[0].result_message({"degrees": 4})]
    after = llm.generate(chat, tools=TOOLS, tool_choice="none", max_tokens=1)
    assert after.prompt.startswith(gen.prompt + gen.text)
    assert '<tool_response>\n{"degrees": 4}\n</tool_response>' in after.prompt


def test_llama_server_calls_and_reads_the_result(qwen_server, reference, tokenizer):
    with nbkit.load(qwen_server) as llm:
        assert_calls_and_reads_the_result(llm, reference, tokenizer)


def assert_held_to_a_call(llm):
    for choice in ("required", "weather", "now"):
        gen = llm.generate("Hello!", tools=TOOLS, tool_choice=choice, temperature=0, max_tokens=80)
        ((name, arguments, problem),) = calls_of(gen)
        assert (choice in ("required", name), problem, gen.incomplete) == (True, None, False)
        jsonschema.validate(arguments, CITY if name == "weather" else {"maxProperties": 0})
        assert all(token.logprob is not None for token in gen.tokens)
    for count in (2, len(gen.tokens) // 2, len(gen.tokens) - 1):
        cut = llm.generate("Hello!", tools=TOOLS, tool_choice="now", temperature=0, max_tokens=count)
        assert (len(cut.tokens), cut.stop_reason, gen.text.startswith(cut.text)) == (count, "length", True)


def test_llama_server_is_held_to_a_call_whose_name_is_in_its_json(qwen_server):
    with nbkit.load(qwen_server) as llm:
        assert_held_to_a_call(llm)


def test_llama_server_is_held_to_a_call_whose_name_is_in_its_markers(gguf, tmp_path):
    with with_template(tmp_path, gguf, "mistralai-Ministral-3-14B-Reasoning-2512") as url, nbkit.load(url) as llm:
        assert_held_to_a_call(llm)


def test_a_real_servers_parsed_calls_come_through_its_openai_route(qwen_server):
    with Relay(qwen_server).serving() as url, nbkit.load(url) as llm:
        gen = llm.generate(chat := asking("Oslo"), tools=TOOLS, temperature=0, max_tokens=40)
        assert (calls_of(gen), gen.answer, gen.stop_reason) == ([("weather", {"city": "Oslo"}, None)], "", "eos")
        chat += [gen.message, gen.tool_calls[0].result_message("4 degrees")]
        assert llm.generate(chat, tools=TOOLS, max_tokens=1).profile.prompt_tokens > gen.profile.prompt_tokens


@pytest.mark.parametrize("kind", ["llama_server", "ollama", "disguised"])
def test_a_servers_template_that_ignores_tools_is_an_error(request, kind):
    upstream = request.getfixturevalue(kind.replace("disguised", "llama_server"))
    refusal = pytest.raises(NbkitError, match=r"(ignores|leaves) tools.*trained for tools")
    with Relay(upstream).serving() as relay, nbkit.load(relay if kind == "disguised" else upstream) as llm, refusal:
        llm.generate("Hello", tools=TOOLS, max_tokens=2, temperature=0)


def test_ollamas_calls_have_their_tokens_and_a_cut_one_is_kept(gguf, tmp_path, reference, tokenizer):
    with ollama_for(tmp_path, gguf, template=OLLAMA_TEMPLATE) as url, nbkit.load(url) as llm:
        options = {"tools": TOOLS, "temperature": 0, "max_tokens": 50}
        gen = llm.generate(chat := asking("Oslo"), **options)
        assert (calls_of(gen), gen.answer) == ([("weather", {"city": "Oslo"}, None)], "")
        assert_raw_logprobs(gen, reference, tokenizer)
        assert llm.generate(asking("東京"), **options).tool_calls[0].arguments == {"city": "東京"}
        (cut,) = llm.generate(chat, **{**options, "max_tokens": 15}).tool_calls
        assert (cut.name, "cut off" in cut.problem, gen.text.startswith(cut.text)) == ("weather", True, True)
        chat += [gen.message, gen.tool_calls[0].result_message("4 degrees")]
        assert "tool\n4 degrees" in llm.generate(chat, tools=TOOLS, max_tokens=1).prompt
        with pytest.raises(NbkitError, match="cannot honour tool_choice"):
            llm.generate(chat, tools=TOOLS, tool_choice="required")


class VllmSaying(StandIn):
    """vLLM's routes over a tokenizer with Qwen's template, in which the tags of a call are tokens."""

    def __init__(self, text):
        super().__init__()
        self.text = text
        self.tokenizer = byte_tokenizer(templates()["Qwen-Qwen2.5-7B-Instruct"], ["<tool_call>", "</tool_call>"])

    def answer(self, method, path, body, handler):
        tokenizer = self.tokenizer
        if path == "/v1/models":
            return 200, {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 4096}]}
        if path == "/detokenize":
            return 200, {"prompt": tokenizer.decode(body["tokens"])}
        if path == "/tokenize":
            if "messages" in body:
                messages = json.loads(json.dumps(body["messages"]), object_hook=as_a_template_takes_it)
                given = {"tools": body.get("tools"), "add_generation_prompt": body["add_generation_prompt"]}
                body = {"prompt": tokenizer.apply_chat_template(messages, tokenize=False, **given)}
            return 200, {"tokens": tokenizer.encode(body["prompt"])}
        if "prompt_logprobs" in body:
            return 200, {"choices": [{"prompt_logprobs": [{each: {"logprob": -1.0}} for each in body["prompt"]]}]}
        if "allowed_token_ids" in body:
            return 200, {"choices": [{"text": tokenizer.decode(body["prompt"], skip_special_tokens=True)}]}
        text = json.dumps(OSLO) if "structured_outputs" in body else self.text
        tokens = [{"token": f"token_id:{each}", "logprob": -0.5} for each in tokenizer.encode(text)]
        return 200, [chunk(text, "stop", {"content": tokens})]


def as_a_template_takes_it(fields):
    if isinstance(fields.get("content"), list):
        fields["content"] = "".join(part.get("text", "") for part in fields["content"])
    return {key: json.loads(value) if key == "arguments" else value for key, value in fields.items()}


@pytest.mark.parametrize("choice", ["auto", "required", "none"])
def test_vllm_renders_the_tools_and_is_sent_the_choice(choice):
    server = VllmSaying(text := f"<tool_call>\n{json.dumps(OSLO)}\n</tool_call>")
    with server.serving() as url, nbkit.load(url) as llm:
        gen = llm.generate("Hi", tools=TOOLS, tool_choice=choice, temperature=0)
    tokenizer, user = server.tokenizer, [{"role": "user", "content": "Hi"}]
    rendered = tokenizer.apply_chat_template(user, list(gen.config.tools), add_generation_prompt=True, tokenize=False)
    assert (gen.prompt, gen.text) == (rendered, text)
    assert calls_of(gen) == [("weather", {"city": "Oslo"}, None)] * (choice != "none")
    sent = [body for _, body, _ in server.seen if body and body.get("stream")][-1]
    assert sent.get("logit_bias") == ({str(*tokenizer.encode("<tool_call>")): -100} if choice == "none" else None)
    if choice == "required":
        valid = jsonschema.Draft202012Validator(sent["structured_outputs"]["json"]).is_valid
        assert (valid(OSLO), valid({**OSLO, "name": "now"})) == (True, False)


class OllamaSaying(StandIn):
    """Each token comes alone and with no text, as in Ollama's `ChatHandler`, and the last with these calls."""

    def __init__(self, tokens, calls, thinking=""):
        super().__init__()
        self.tokens, self.calls, self.thinking = tokens, calls, thinking

    def answer(self, method, path, body, handler):
        fixed = {"/v1/models": {"data": [{"id": "m:1"}]}, "/api/version": {"version": "1"}, "/api/ps": {"models": []}}
        if not (body and body.get("logprobs")):
            return 200, fixed.get(path, {})
        events = [({"thinking": self.thinking}, self.thinking)] if self.thinking else []
        events += [({}, token) for token in self.tokens[:-1]]
        events += [({"tool_calls": [{"function": each} for each in self.calls]}, self.tokens[-1])]
        sent = [
            {"message": {"content": "", **said}, "logprobs": [{"token": token, "logprob": -0.5}]}
            for said, token in events
        ]
        return 200, map(json.dumps, [*sent, {"message": {"content": ""}, "done_reason": "stop"}])


OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    ("tokens", "parsed", "problem", "is_tinted"),
    [
        ('{"name": "|weather|", "parameters": {"city": |"Oslo"|}}', [OSLO], None, True),
        ('[TOOL_CALLS]|weather|[ARGS]|{"city": |"Oslo"|}', [OSLO], None, True),
        ("CALL |weather| WITH |Oslo", [OSLO], None, False),
        ('<tool_call>|{"name": "|weather|", "arguments": {"city": |"Oslo"|]|</tool_call>', [], "malformed", True),
        ('<tool_call>|{"name": "|whether|", "arguments": {"city": |"Oslo"|}}|</tool_call>', [], "no tool named", True),
    ],
)
@pytest.mark.parametrize("thinking", ["", "Hm."])
def test_ollamas_tokens_are_read_in_any_usual_format(tokens, parsed, problem, is_tinted, thinking):
    with OllamaSaying(tokens.split("|"), parsed, thinking).serving() as url, nbkit.load(url) as llm:
        gen = llm.generate("Hi", tools=TOOLS)
    (call,) = gen.tool_calls
    assert (call.arguments, gen.answer, gen.thinking) == ({"city": "Oslo"}, "", thinking or None)
    assert problem in call.problem if problem else call.problem is None
    assert ('"Oslo"  61%' in gen.heatmap().text) == is_tinted


def piece(arguments, index=0, logprob=None, **first):
    id = first.pop("id", None)
    logprobs = logprob and {"content": [{"token": arguments, "logprob": logprob}]}
    return chunk(
        logprobs=logprobs, tool_calls=[{"index": index, "id": id, "function": {"arguments": arguments, **first}}]
    )


def answer_to(events, finish="tool_calls", **options):
    with (server := Scripted([*events, chunk(finish=finish)])).serving() as url, nbkit.load(url) as llm:
        return llm.generate("Hi", **{"tools": TOOLS, "temperature": 0, **options}), server.bodies[0]


WEATHER, NOW = {"name": "weather", "id": "a"}, {"name": "now", "id": "b"}


@pytest.mark.parametrize(
    "events",
    [
        [piece("", **WEATHER), piece('{"city": '), piece('"Oslo"}'), piece("", 1, **NOW)],
        [piece('{"city": ', **WEATHER), piece("{", 1, **NOW), piece('"Oslo"}'), piece("}", 1)],
        [piece('{"city": "Oslo"}', None, **WEATHER), piece("{}", None, **NOW)],
        [piece({"city": "Oslo"}, name="weather"), piece({}, name="now")],
        [piece("", name="wea"), piece('{"city": ', name="ther"), piece('"Oslo"}', name="weather"), piece("", 1, **NOW)],
    ],
    ids=["in order", "interleaved", "no index", "objects", "split name"],
)
def test_calls_are_put_together_however_they_are_streamed(events):
    gen, _ = answer_to([chunk(reasoning="Hm."), chunk("Let me see."), *events])
    assert calls_of(gen) == [("weather", {"city": "Oslo"}, None), ("now", {}, None)]
    assert (gen.thinking, gen.answer, gen.stop_reason) == ("Hm.", "Let me see.", "eos")
    assert not any("reason of its own" in note for note in gen.notes)


def test_only_tokens_that_spell_an_argument_give_it_a_probability():
    other = piece('{"city": ', logprob=-0.1, **WEATHER)
    gen, _ = answer_to([other, piece('"Oslo"', logprob=math.log(0.25)), piece("}")])
    assert [token.logprob for token in gen.tokens if "Oslo" in token.text] == [math.log(0.25)]
    assert [token.logprob for token in gen.tokens if "weather" in token.text] == [None]


@pytest.mark.parametrize(("finish", "problem"), [("length", "cut off"), ("tool_calls", "malformed")])
def test_a_broken_call_keeps_its_text(finish, problem):
    gen, _ = answer_to([piece('{"city": "Os', **WEATHER)], finish)
    assert (problem in gen.tool_calls[0].problem, '{"city": "Os' in gen.message["content"]) == (True, True)
    assert "tool_calls" not in gen.message


def test_a_call_that_is_cut_off_before_the_server_sends_any_of_it_has_a_note():
    assert any("hold back the start of a tool call" in note for note in answer_to([], "length")[0].notes)


def test_what_is_sent_is_openais_form_and_the_result_answers_the_call():
    def weather(city: str) -> float:
        """The weather."""

    gen, body = answer_to([piece('{"city": "Oslo"}', **WEATHER)], tools=[weather], tool_choice="weather")
    function = {**TOOLS[0], "parameters": {**CITY, "properties": {"city": {"type": "string"}}}}
    assert body["tools"] == [{"type": "function", "function": function}]
    assert body["tool_choice"] == {"type": "function", "function": {"name": "weather"}}
    with (server := Scripted([chunk("Cold.", "stop")])).serving() as url, nbkit.load(url) as llm:
        llm.generate([{"role": "user", "content": "Hi"}, gen.message, gen.tool_calls[0].result_message(4.0)])
    _, called, result = server.bodies[0]["messages"]
    assert called["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert (result["tool_call_id"], result["content"]) == (called["tool_calls"][0]["id"], "4.0")


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        ([chunk("No.")], {"tool_choice": "required"}, "did not keep to tool_choice='required': the model called no"),
        ([piece("{}", **NOW)], {"tool_choice": "weather"}, "the model called now"),
        ([piece("{}", **NOW)], {"tool_choice": "none"}, "the model called now"),
        ([chunk(tool_calls=[{"function": {"name": 3}}])], {}, r"tool_calls\[0\].function.name is a whole number"),
        ([], {"tools": [{"name": "a", "description": "<|im_end|>"}]}, "may read as a control token"),
        ([], {"raw": True}, "tools works through a chat template"),
    ],
)
def test_what_a_server_would_get_wrong_is_an_error(events, options, message):
    with pytest.raises(NbkitError, match=message):
        answer_to(events, "stop", **options)
