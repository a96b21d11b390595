"""From the harness's strings to token ids, by the rules of its own transformers model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import lru_cache

from lm_eval.utils import get_rolling_token_windows

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.decoding.likelihoods import Continuation
from nbkit.decoding.prompts import PromptEncoder

logger = logging.getLogger("lm_eval.models.nbkit")  # so that the harness's verbosity applies


class Tokenizer:
    """The harness sends text that is already in its chat template, so a control token in it is read as one."""

    def __init__(self, encoder: PromptEncoder, max_length: int, add_bos: bool | None, prefix: int | None) -> None:
        self.encoder, self.max_length = encoder, max_length
        self._add_bos = None if add_bos is None else checks.flag("add_bos_token", add_bos)
        self._encode = lru_cache(maxsize=8)(encoder.vocabulary.encode)  # a context comes once for each choice
        self._truncated = 0
        self.bos = self._named("bos_token") or encoder.opening[:1]
        if add_bos and not self.bos:
            raise InputError("This model's tokenizer names no start token. Leave out add_bos_token.")
        given = [] if prefix is None else [checks.whole("prefix_token_id", prefix, 0, encoder.vocabulary.size - 1)]
        self.prefix = given or self.bos or self._named("eos_token")
        self._starts = tuple(filter(None, (self._spelling(self.bos), self._spelling(self.prefix))))

    def ids(self, text: str) -> list[int]:
        """With the tokenizer's special tokens, unless the text brings its own start token."""
        if self._add_bos is False or text.startswith(self._starts):
            return self._encode(text)
        forced = self.bos if self._add_bos and not self.encoder.opening else []
        return forced + self._encode(text, add_special=True)

    def pair(self, context: str, continuation: str) -> Continuation:
        """Both are tokenized as one text, and spaces that end the context count as the continuation's."""
        whole, stripped = context + continuation, context.rstrip()
        if context and (before := self.ids(stripped)):
            after = self.ids(whole)[len(before) :]
            after = after or self.encoder.continuation(whole[len(stripped) :])  # all of it merged into the context
        else:
            before, after = self._empty_context(), self._encode(whole)
            after = after[1:] if after[:1] == before and after[1:] else after
        if not after:
            raise InputError(f"A request has nothing to score after {context[-60:]!r}. Check the task's choices.")
        if len(after) > self.max_length:
            raise InputError(
                f"A continuation has {len(after):,} tokens, and max_length is {self.max_length:,}. "
                "Raise it, or load the model with a larger n_ctx."
            )
        ids = self._last(self.max_length + 1, before + after)
        return Continuation(ids, len(ids) - len(after))

    def windows(self, text: str) -> Iterator[Continuation]:
        """Each token is scored once, the first after the prefix token."""
        prefix = self._empty_context()[0]
        for read, scored in get_rolling_token_windows(self.ids(text), prefix, self.max_length, context_len=1):
            yield Continuation([*read, scored[-1]], len(read) + 1 - len(scored))

    def prompt(self, context: str, max_tokens: int) -> tuple[int, ...]:
        """As much of its end as leaves room for the answer."""
        if max_tokens >= self.max_length:
            raise InputError(
                f"The task generates up to {max_tokens:,} tokens, which leaves no room for a prompt in "
                f"{self.max_length:,}. Lower max_gen_toks in gen_kwargs, or raise max_length and the model's n_ctx."
            )
        return tuple(self._last(self.max_length - max_tokens, self.ids(context) or self._empty_context()))

    def warn_of_truncation(self) -> None:
        if count := self._truncated:
            self._truncated = 0
            logger.warning(
                f"{count:,} of the requests lost the start of their context, to fit in {self.max_length:,} tokens. "
                "To keep it, raise max_length and the model's n_ctx."
            )

    def _last(self, count: int, ids: list[int]) -> list[int]:
        self.encoder.check_ids(ids)
        self._truncated += len(ids) > count
        return ids[-count:]

    def _empty_context(self) -> list[int]:
        if not self.prefix:
            raise InputError("This model names no start or end token to put before a text. Pass prefix_token_id.")
        return self.prefix

    def _named(self, name: str) -> list[int]:
        spelling = self.encoder.vocabulary.special_tokens.get(name)
        return self._encode(spelling)[-1:] if spelling else []

    def _spelling(self, ids: list[int]) -> str:
        return b"".join(map(self.encoder.vocabulary.piece, ids)).decode(errors="replace")
