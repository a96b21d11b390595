"""llama.cpp's server, through its own routes, which say more than its OpenAI ones."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.constraints import is_gbnf
from nbkit.core.errors import InputError, LoadError
from nbkit.core.filled import joined
from nbkit.core.progress import Progress, report
from nbkit.core.thinking import TAG, THINK_TAGS, ReplyFormat
from nbkit.decoding.blocks import encode_in_blocks
from nbkit.decoding.control_tokens import as_reply, is_bracketed
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.multimodal import Attachments
from nbkit.decoding.prompts import NO_ECHO, PromptEncoder, attachments_of
from nbkit.decoding.scoring import ScoringPlan
from nbkit.engines.backend import Report, Request
from nbkit.engines.servers import raw_logprobs
from nbkit.engines.servers.compatible import find_model, is_routed, route_url
from nbkit.engines.servers.connection import Connection, RefusedError
from nbkit.engines.servers.fields import LLAMA_CPP, Field, Fields
from nbkit.engines.servers.messages import base64_file
from nbkit.engines.servers.replies import LISTED, TIMINGS, Reply, listed_step, ranked, text_in, timings_report
from nbkit.engines.servers.shapes import checked, unexpected
from nbkit.engines.servers.tokenizing import WITH_MEDIA, RemoteVocabulary, TokenizingServer

_step = partial(listed_step, id_key="id")
_FORCING_BIAS = 1000.0
_BLOCK_CHARS = 16_000
# The order of nbkit's own sampler; llama.cpp's default applies the temperature last.
SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
_LARGEST_VOCABULARY = 2**20
_DRAFTED = (
    "This llama-server sends no logprobs for the tokens that come from speculative decoding, so those are not tinted. "
    "Start it without a draft model or --spec-type, or update it."
)
_PROPS = {
    "default_generation_settings": {"n_ctx": int},
    "modalities?": dict,
    **dict.fromkeys(("chat_template?", "bos_token?", "eos_token?", "media_marker?"), str),
}
_EVENT = {
    "content": str,
    "tokens_predicted": int,
    "tokens?": [int],
    "completion_probabilities?": LISTED,
    "stop_type?": str,
    "tokens_evaluated?": int,
    "timings?": TIMINGS,
}


def describe(connection: Connection, model: Mapping[str, Any], *facts: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The server's `/props`, and the `facts` from its list of models, which an older router leaves out."""
    routed = is_routed(model)
    if routed:
        report(Progress(f"llama-server is loading {model['id']}"))
    try:
        props = connection.call(route_url(connection, model, "props"), shape=_PROPS)
    except RefusedError as error:
        if "model is not loaded" not in str(error):
            raise
        raise LoadError(
            f"llama-server has not loaded {model['id']}. Load it there, or start it without --no-models-autoload."
        ) from None
    if routed and "meta" not in model:  # it lists them once the model is loaded
        model = find_model(connection, model["id"])
    checked(model, {"meta?" if routed else "meta": dict.fromkeys(facts, int)}, f"{connection.api}/models")
    return props, model.get("meta") or {}


def gbnf(grammar: str) -> str:
    if not is_gbnf(grammar):
        raise InputError("llama-server takes a grammar in GBNF, not in Lark. Rewrite it, or use another backend.")
    return grammar


def _one_of(choices: Sequence[str]) -> str:
    return "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in choices)


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text and "\ufffd".encode() not in text


class _Vocabulary(RemoteVocabulary):
    text_field = "content"

    def __init__(self, connection: Connection, model: str, props: Mapping[str, Any], size: int) -> None:
        super().__init__(connection, model)
        self._pieces: dict[int, bytes] = {}
        self.size = size
        self.chat_template: str | None = props.get("chat_template")
        self.special_tokens = {name: props[name] for name in ("bos_token", "eos_token") if name in props}

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        if add_special or len(text) <= _BLOCK_CHARS:
            return self.tokenize(text, add_special=add_special)
        return encode_in_blocks(text, _BLOCK_CHARS, self.tokenize)

    def tokenize(self, text: str, **options: bool) -> list[int]:
        shape = {"tokens": [{"id": int, "piece": (str, [int])}]}
        tokens = self._post("tokenize", shape, content=text, with_pieces=True, **options)["tokens"]
        for token in tokens:
            piece = token["piece"]
            self._pieces[token["id"]] = piece.encode() if isinstance(piece, str) else bytes(piece)
        return [token["id"] for token in tokens]

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token]).encode()
        return self._pieces[token]


class _Encoder(PromptEncoder):
    vocabulary: _Vocabulary

    def decode(self, ids: Sequence[int]) -> str:
        self.check_ids(ids)
        text = self.vocabulary.decode(ids)
        return text.removeprefix(" ") if self.adds_space else text

    def _is_special(self, token: int) -> bool:
        spelling = self._spelling(token).strip()
        return is_bracketed(spelling) and token not in self.vocabulary.tokenize(spelling, parse_special=False)


class LlamaServer(TokenizingServer):
    encoder: _Encoder
    fields: ClassVar[Fields] = {
        **LLAMA_CPP,
        "schema": Field("json_schema"),
        "grammar": Field("grammar", gbnf),
        "choices": Field("grammar", _one_of),
        **dict.fromkeys(("think", "template_args")),
    }
    logprob_rule = raw_logprobs.ALWAYS_RAW

    def __init__(self, connection: Connection, model: Mapping[str, Any], config: ModelConfig) -> None:
        self._props, meta = describe(connection, model, "n_vocab")
        super().__init__(connection, model, config)
        vocabulary = _Vocabulary(connection, self.model, self._props, meta.get("n_vocab", _LARGEST_VOCABULARY))
        self.encoder = _Encoder(vocabulary, self.info.n_ctx or 0)
        takes = self._props.get("modalities") or {}
        self.capabilities = replace(self.capabilities, images=bool(takes.get("vision")), audio=bool(takes.get("audio")))

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        if not (attachments := attachments_of(request.prompt, request.config)):
            yield from super().score(request, text, echo)
            return
        if echo:
            raise InputError(NO_ECHO)
        # With media it takes text, not ids, so each token is forced after the text before it.
        shown, prompt, _ = self._with_media(request, attachments, text)
        yield Report(prompt=shown)
        before, n_top = b"", request.config.top_logprobs
        for token in self.encoder.continuation(text):
            piece = self.encoder.vocabulary.piece(token)
            if _is_utf8(before) and _is_utf8(piece):
                yield _step(self._forced(prompt(before.decode()), token, max(1, n_top), request), n_top)
            else:
                yield Step(id=token, piece=piece)
            before += piece

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        if not (attachments := attachments_of(request.prompt, request.config)):
            yield from super()._stream(request, reply)
            return
        shown, prompt, known = self._with_media(request, attachments)
        yield Report(prompt=shown)
        room = request.config.max_tokens
        yield from self._reply(lambda steps: prompt(text_in(steps)), known, room, request, reply)

    def _with_media(
        self, request: Request, attachments: Attachments, scored: str | None = None
    ) -> tuple[str, Callable[[str], dict[str, Any]], ReplyFormat]:
        """The prompt's text, the server's form of it with some text appended, and the format of the reply."""
        written = {kind: self.encoder.written_marker(kind) or f"<__{kind}__>" for kind in attachments.items}
        text, known = self.encoder.text_with_media(request.messages, request.config, written, scored)
        # Each process picks a random marker of its own, and a router starts another whenever it loads the model again.
        props = self.connection.call(route_url(self.connection, self.entry, "props"), None, request, shape=_PROPS)
        marker = props.get("media_marker", "<__media__>")
        whole = joined([text, as_reply(scored or "", known)])
        self.encoder.require_uncut(whole, WITH_MEDIA, [marker, *written.values()])
        pieces = list(attachments.split(text, written))
        # Unlike ids, a text gets the server's own opening token.
        opening = self.encoder.vocabulary.decode(self.encoder.vocabulary.encode("", add_special=True))
        marked = "".join(piece if isinstance(piece, str) else marker for piece in pieces).removeprefix(opening)
        files = [base64_file({"type": each[0], each[0]: each[1]}) for each in pieces if not isinstance(each, str)]
        return text, lambda more: {"prompt_string": marked + more, "multimodal_data": files}, known

    def _context_length(self, config: ModelConfig) -> int:
        return int(self._props["default_generation_settings"]["n_ctx"])

    def _body(self, config: GenerationConfig) -> dict[str, Any]:
        return super()._body(config) | {"samplers": SAMPLERS}

    def _complete(
        self, ids: Sequence[int] | Mapping[str, Any], count: int, request: Request, reply: Reply
    ) -> Generator[Step | Report]:
        config, known = request.config, reply.format if reply.format and reply.format.closing else THINK_TAGS
        calls, banned = self.encoder.call_format(config), self.encoder.banned_ids(config)
        markers = known.opening + known.closing + known.gap + known.lead + "".join(calls.markers if calls else ())
        body = {
            # It gives a special token no text, unless it is listed.
            "preserved_tokens": TAG.findall(markers),
            **({"stop": calls.stops} if calls and calls.stops else {}),
            **({"logit_bias": [[token, False] for token in sorted(banned)]} if banned else {}),
            **self._body(config),
            "repeat_last_n": self.info.n_ctx,
            **self.extra,
            "model": self.model,
            "prompt": ids,
            "n_predict": count,
            "n_probs": max(1, config.top_logprobs),
            "stream": True,
        }
        seen, last = 0, {}
        for last in self.connection.events(f"{self.connection.root}/completion", body, request, _EVENT):
            steps = [_step(entry, config.top_logprobs) for entry in last.get("completion_probabilities") or []]
            if not steps and last.get("tokens") and not last.get("stop"):
                steps, reply.why_missing = [Step(id=token, piece=b"") for token in last["tokens"]], _DRAFTED
            # It says nothing of the tokens that leave a character unfinished, except by its count.
            skipped, seen = last["tokens_predicted"] - seen - len(steps), last["tokens_predicted"]
            yield from self._add_chunk(reply, last["content"], [Step(piece=b"")] * min(skipped, count) + steps)
        finish = {"limit": "length", "eos": "stop", "word": "stop"}.get(last.get("stop_type") or "")
        yield from reply.end(finish, seen, timings_report(last.get("timings") or {}, last.get("tokens_evaluated")))

    def score_ids(self, plan: ScoringPlan, request: Request) -> Iterator[Step]:
        """It cannot echo a prompt, so each token is forced in turn. Its cache makes that one step each."""
        n_top = request.config.top_logprobs
        for position in range(max(plan.first, 1), len(plan.ids)):
            before, token = plan.ids[:position], plan.ids[position]
            piece = self.encoder.vocabulary.piece(token)
            if _is_utf8(piece):
                yield _step(self._forced(before, token, max(1, n_top), request), n_top)
                continue
            # Part of a character cannot be forced, so it is looked up among the alternatives to a whole one.
            (*_, whole) = self.tokenize("a")
            for width in (max(200, n_top), self.encoder.vocabulary.size):
                top = _step(self._forced(before, whole, width, request), width).top
                if found := next((other for other in top if other.id == token), None):
                    break
            yield ranked(Step(piece=piece, logprob=found.logprob if found else None), top[:n_top], n_top)

    def _forced(self, ids: list[int] | Mapping[str, Any], token: int, n_probs: int, request: Request) -> Any:
        body = {"model": self.model, "prompt": ids, "n_predict": 1, "n_probs": n_probs, "temperature": 0}
        body |= {"logit_bias": [[token, _FORCING_BIAS]], "response_fields": ["completion_probabilities"]}
        url = f"{self.connection.root}/completion"
        shape = {"completion_probabilities": [{**LISTED[0], "logprob": float}]}
        if entries := self.connection.call(url, body, request, shape=shape)["completion_probabilities"]:
            return entries[0]
        raise unexpected(url, "completion_probabilities is empty")
