"""The harness's model interface, over any of nbkit's language models."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from nbkit.analysis.harness.generating import answer_text, config_of, generate
from nbkit.analysis.harness.scoring import score
from nbkit.analysis.harness.tokenizing import Tokenizer, logger
from nbkit.core import checks, progress
from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.identity import short_digest
from nbkit.core.messages import Message, Prompt, is_continued
from nbkit.core.options import build
from nbkit.decoding.likelihoods import Likelihood
from nbkit.engines.engine_runner import EngineRunner
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.views.live import passing_progress


class Conversation(str):
    """Messages as JSON, for a backend that applies its chat template by itself. The harness passes on only strings."""


class NbkitLM(LM):  # type: ignore[misc]
    """Made by `nbkit.as_lm_eval`."""

    def __init__(
        self, llm: LLM, max_length: int | None, add_bos: bool | None, prefix: int | None, template: dict[str, Any]
    ) -> None:
        super().__init__()
        self.llm, self._client = llm, client_of(llm)
        self._template_options = {name: value for name, value in template.items() if value is not None}
        self._template_config = build(GenerationConfig, None, self._template_options)
        self._tokenizer: Tokenizer | None = None
        self._in_thought = False
        runner = self._client.runner()
        if runner.encoder is None:
            given = {"max_length": max_length, "add_bos_token": add_bos, "prefix_token_id": prefix}
            if names := [name for name, value in given.items() if value is not None]:
                raise InputError(f"The {llm.info.backend} backend tokenizes by itself. Leave out {names[0]}.")
            self._client.check_options(self._template_options)
            return
        longest = runner.max_scored_tokens() - (not isinstance(runner, EngineRunner))  # a server reads the last id too
        if max_length is not None and checks.whole("max_length", max_length, 1) > longest:
            raise InputError(
                f"max_length is {max_length:,}, and this model reads {longest:,} tokens at a time. "
                "Lower it, or load the model with a larger n_ctx."
            )
        self._tokenizer = Tokenizer(runner.encoder, max_length or longest, add_bos, prefix)
        if self._template_options:
            self._client.prepare_template("Hello", self._template_config)
            runner.encoder.check_template_options(self._template_config)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        tokenizer, results = self._scoring_tokenizer(), {}
        if self._template_config.think:
            raise InputError("A choice is scored with no thought before it. Pass think=False for this task.")
        if self._in_thought:
            logger.warning("The chat template opens a thought, and choices are scored inside it. Pass think=False.")

        def keep(index: int, likelihood: Likelihood) -> None:
            results[index] = likelihood.logprob, likelihood.greedy
            self.cache_hook.add_partial("loglikelihood", requests[index].args, results[index])

        with passing_progress():
            pairs = [tokenizer.pair(*args) for args in _arguments(requests)]
            tokenizer.warn_of_truncation()
            score(self._client.runner(), pairs, keep)
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        tokenizer, totals = self._scoring_tokenizer(), [0.0] * len(requests)

        def keep(index: int, likelihood: Likelihood) -> None:
            totals[text := texts[index]] += likelihood.logprob
            left[text] -= 1
            if not left[text]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[text].args, totals[text])

        with passing_progress():
            windows = [list(tokenizer.windows(*args)) for args in _arguments(requests)]
            left, texts = list(map(len, windows)), [text for text, own in enumerate(windows) for _ in own]
            score(self._client.runner(), [window for own in windows for window in own], keep)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        encoder, results, unanswered = self._client.runner().encoder, [""] * len(requests), 0
        special = encoder.vocabulary.special_ids() if encoder else frozenset()

        def keep(index: int, gen: Generation) -> None:
            nonlocal unanswered
            results[index] = answer_text(gen, encoder, special)
            unanswered += bool(gen.tokens) and not gen.answered
            self.cache_hook.add_partial("generate_until", requests[index].args, results[index])

        with passing_progress():
            prepared = [self._generation(*args) for args in _arguments(requests)]
            if self._tokenizer:
                self._tokenizer.warn_of_truncation()
            generate(self._client, prepared, keep)
        if unanswered:
            logger.warning(
                f"{unanswered:,} of the replies ended while thinking, and count as empty. "
                "Raise max_gen_toks in gen_kwargs, or pass think=False."
            )
        return results

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the start of the answer."""
        if (encoder := self._client.runner().encoder) is None:
            return Conversation(json.dumps(chat_history, ensure_ascii=False))
        if not encoder.has_template:
            raise InputError(
                f"{self.llm.info.name} has no chat template. Leave out apply_chat_template, "
                "or load the model with a chat_template."
            )
        if add_generation_prompt == is_continued(chat_history):
            variables = dict(self._template_config.template_args or {})
            return "".join([encoder.template.render(chat_history, add_generation_prompt, variables)])
        framed = encoder.template.frame(chat_history, self._template_config)
        self._in_thought = framed.format.begins == "thought"
        return "".join([framed.text])  # as a plain string

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's source, for the harness's records."""
        encoder = self._client.runner().encoder
        return (encoder and encoder.template_source) or "" if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness names its file of cached prompts by this, so it covers all that they depend on."""
        info = self.llm.info
        facts = [info.source, info.revision, info.backend, self.chat_template(True), self._template_options]
        return f"{re.sub(r'[^A-Za-z0-9.-]', '_', info.name)[:60]}-{short_digest(json.dumps(facts).encode())}"

    def get_model_info(self) -> dict[str, Any]:
        """What the harness adds to the `config` of its results."""
        length = {"max_length": self._tokenizer.max_length} if self._tokenizer else {}
        return {"model": str(self.llm.info), "nbkit": {**asdict(self.llm.info), **length, **self._template_options}}

    def __repr__(self) -> str:
        return f"<lm_eval model of {self.llm.info}>"

    def _scoring_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                f"The {self.llm.info.backend} backend cannot score token ids, so it runs only generate_until tasks. "
                "For this one, use an in-process backend, vLLM or llama-server."
            )
        return self._tokenizer

    def _generation(self, context: str, gen_kwargs: dict[str, Any]) -> tuple[Prompt, GenerationConfig]:
        if isinstance(context, Conversation):
            config = config_of(self._client, gen_kwargs, self._template_options)
            return self._client.check_prompt(json.loads(context)), config
        if self._tokenizer is None:
            return self._client.check_prompt(context), config_of(self._client, gen_kwargs, {"raw": True})
        config = config_of(self._client, gen_kwargs, {})
        return self._tokenizer.prompt(context, config.max_tokens), config


def _arguments(requests: Sequence[Instance]) -> Iterator[tuple[Any, ...]]:
    for done, request in enumerate(requests):
        progress.report(progress.Progress("Tokenizing", done, len(requests)))
        yield request.args
