"""What the in-process libraries share: prefixes, windows, batches of bounded size, and the recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nbkit.backends.embedding.engine import Batch
from nbkit.backends.embedding.recipe import Recipe
from nbkit.backends.embedding.splitting import Splitter, Window, averaged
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
        """Each pass is a call of its own, so that an interrupt does not leave a long text running."""
        texts, skipped = self._owner.call(partial(self._windows, items, config))
        rows = [(window.item, skip) for windows, skip in zip(texts, skipped, strict=True) for window in windows]
        step = max(1, _PASS_TOKENS // max(len(ids) for ids, _ in rows))
        passes = [self._owner.call(partial(_pass, rows[first : first + step])) for first in range(0, len(rows), step)]
        return averaged(texts, passes, config.normalize)

    def tokenize(self, text: str) -> list[int]:
        return self._owner.call(lambda encoder: _ids(encoder, [text])[0])

    def close(self) -> None:
        self._owner.close()

    def _describe(self, encoder: Encoder) -> None:
        self.info, recipe = encoder.info, encoder.recipe
        self.prefixes = recipe.prefixes
        used = "the last token's vector" if recipe.modes[0] == "lasttoken" else "the mean of its tokens' vectors"
        self.notes: Sequence[str] = () if recipe.stated else (f"This model states no pooling, so a text gets {used}.",)
        self._splitter = Splitter(self.info.n_ctx or 0, lambda text, special: encoder.tokenize([text], special)[0])
        (trial,), _ = self._windows(["a"], EmbeddingConfig(prefix="", truncate=True), encoder)
        self.dim: int = _pass([(trial[0].item, 0)], encoder).vectors.shape[1]

    def _windows(
        self, items: Sequence[Item], config: EmbeddingConfig, encoder: Encoder
    ) -> tuple[list[list[Window]], list[int]]:
        """Each text's windows, and how many tokens at the start of each are left out of the pooling."""
        recipe = encoder.recipe
        prefix = recipe.default_prefix if config.prefix is None else config.prefix
        prefix = prefix.lower() if recipe.lower_case else prefix
        encoded = iter(_ids(encoder, [prefix + item for item in items if isinstance(item, str)]))
        whole = [(next(encoded), prefix) if isinstance(item, str) else (item, "") for item in items]
        _check([ids for ids, _ in whole], encoder.vocabulary_size)
        skipped = len(self._splitter.lead(prefix)) if prefix and not recipe.pools_prefix else 0
        texts = [self._splitter.windows(ids, own, config.truncate) for ids, own in whole]
        return texts, [skipped if own else 0 for _, own in whole]


def _pass(rows: Sequence[tuple[Any, int]], encoder: Encoder) -> Batch:
    texts, starts = [ids for ids, _ in rows], np.array([skipped for _, skipped in rows])
    lengths = np.array([len(ids) for ids in texts])
    places = np.arange(lengths.max())
    with PeakMemory(encoder.memory_bytes) as peak:
        vectors = encoder.pooled(texts, (starts[:, None] <= places) & (places < lengths[:, None]))
    for layer in encoder.recipe.layers:
        vectors = layer(vectors)
    return Batch(vectors, [False] * len(rows), int(lengths.sum()), peak.bytes)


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
