"""What the in-process libraries share: prefixes, cutting, batches of bounded size, and the recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nbkit.backends.embedding.engine import Batch, Cutter
from nbkit.backends.embedding.recipe import Recipe
from nbkit.backends.owner import Owner
from nbkit.backends.peak import PeakMemory
from nbkit.backends.settings import DEFAULT_N_CTX, context_length
from nbkit.core.config import ModelConfig
from nbkit.core.embedding import EmbeddingConfig, Item
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo

_PASS_TOKENS = 8192  # padding included; it bounds the memory of one pass, whatever batch_size is
_COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")
Tokenize = Callable[[list[str], bool], list[list[int]]]


class Encoder(Protocol):
    """One library's model. `info.n_ctx` is the most tokens that it is given."""

    info: ModelInfo
    recipe: Recipe
    vocabulary_size: int
    tokenize: Tokenize
    """Texts to ids, with or without special tokens."""

    def pooled(self, texts: Sequence[Sequence[int]], counted: NDArray[np.bool_]) -> NDArray[np.float32]: ...

    def memory_bytes(self) -> int: ...

    def close(self) -> None: ...


class LocalEngine:
    def __init__(self, load: Callable[[], Encoder]) -> None:
        self._owner = Owner(load)
        try:
            self._owner.call(self._describe)
        except BaseException:
            self._owner.close(wait=False)
            raise

    def embed(self, items: Sequence[Item], config: EmbeddingConfig) -> Batch:
        return self._owner.call(lambda encoder: self._embed(encoder, items, config.prefix))

    def tokenize(self, text: str) -> list[int]:
        return self._owner.call(lambda encoder: _ids(encoder, [text])[0])

    def close(self) -> None:
        self._owner.close()

    def _describe(self, encoder: Encoder) -> None:
        self.info, recipe = encoder.info, encoder.recipe
        self.prefixes = recipe.prefixes
        used = "the last token's vector" if recipe.modes[0] == "lasttoken" else "the mean of its tokens' vectors"
        self.notes: Sequence[str] = () if recipe.stated else (f"This model states no pooling, so a text gets {used}.",)
        self._cutter = Cutter(self.info.n_ctx or 0, lambda text, special: encoder.tokenize([text], special)[0])
        self.dim: int = self._embed(encoder, ["a"], "").vectors.shape[1]

    def _embed(self, encoder: Encoder, items: Sequence[Item], prefix: str | None) -> Batch:
        recipe = encoder.recipe
        prefix = recipe.default_prefix if prefix is None else prefix
        encoded = iter(_ids(encoder, [prefix + item for item in items if isinstance(item, str)]))
        whole = [next(encoded) if isinstance(item, str) else item for item in items]
        _check(whole, encoder.vocabulary_size)
        texts = [self._cutter.cut(ids) for ids in whole]
        skipped = (
            len(_ids(encoder, [prefix])[0]) - len(self._cutter.closing) if prefix and not recipe.pools_prefix else 0
        )
        starts = np.array([skipped * isinstance(item, str) for item in items])
        lengths = np.array([len(ids) for ids in texts])
        step, parts = max(1, _PASS_TOKENS // lengths.max()), []
        with PeakMemory(encoder.memory_bytes) as peak:
            for rows in (slice(first, first + step) for first in range(0, len(texts), step)):
                places = np.arange(lengths[rows].max())
                parts.append(
                    encoder.pooled(texts[rows], (starts[rows, None] <= places) & (places < lengths[rows, None]))
                )
        vectors = np.concatenate(parts)
        for layer in recipe.layers:
            vectors = layer(vectors)
        return Batch(vectors, [len(ids) > self._cutter.limit for ids in whole], int(lengths.sum()), peak.bytes)


def tokenizing(tokenizer: Any) -> Tokenize:
    """With a transformers tokenizer."""
    bare = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    return lambda texts, special: list(tokenizer(texts, add_special_tokens=special, **bare)["input_ids"])


def with_limit(
    info: ModelInfo, config: ModelConfig, recipe: Recipe, settings: Mapping[str, Any], tokenizer: Any
) -> ModelInfo:
    """The length that the model was tuned for, unless `n_ctx` names another that it has positions for."""
    positions = settings.get("max_position_embeddings") or settings.get("n_positions") or 0
    positions -= 2 * (settings.get("model_type") in _COUNT_FROM_PADDING)
    most = context_length(config, positions if positions > 0 else None)
    usual = min(most, DEFAULT_N_CTX, recipe.max_tokens or tokenizer.model_max_length)
    return replace(info, n_ctx=config.n_ctx or int(usual))


def _ids(encoder: Encoder, texts: list[str]) -> list[list[int]]:
    texts = [text.lower() for text in texts] if encoder.recipe.lower_case else texts
    return encoder.tokenize(texts, True) if texts else []


def _check(texts: Sequence[Sequence[int]], size: int) -> None:
    if not all(texts):
        raise InputError("A text is empty, and this model has no token to stand for that. Leave it out.")
    if (highest := max(map(max, texts))) >= size:
        raise InputError(f"There is no token id {highest}: this model's end at {size - 1}. Use its own tokenize.")
