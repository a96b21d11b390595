"""The methods of `LLM` that look inside it, or make a variant of it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, TypeAlias, TypeVar

from nbkit.core import interrupts
from nbkit.core.messages import PromptLike
from nbkit.models.base import Model
from nbkit.models.client import LLMClient
from nbkit.models.inside.activations import read_attention, read_stream
from nbkit.models.inside.adapters import with_adapter
from nbkit.models.inside.inspector import Inspector
from nbkit.models.inside.lens import read_lens
from nbkit.models.inside.patching import patch
from nbkit.models.inside.steering import checked_heads, checked_steering, find_direction
from nbkit.models.inside.variants import variant_of
from nbkit.results.activations import Activations
from nbkit.results.attention import Attention
from nbkit.results.direction import Direction
from nbkit.results.generation import Generation
from nbkit.results.layered import Layers
from nbkit.results.lens import Lens
from nbkit.results.patching import Patching

TextLike: TypeAlias = PromptLike | Generation
Same = TypeVar("Same", bound="Inspectable")


class Inspectable(Model[LLMClient]):
    _last_patch: Patching | None = None

    @interrupts.watched()
    def activations(self, text: TextLike, layers: Layers = None) -> Activations:
        """The residual stream after each block, at each token. It needs transformers, llama.cpp or MLX.

        Args:
            text: A text, which is read as `score` reads it; or chat messages, token ids or a `Generation`.
            layers: One layer or several, counted from 0. By default, all.

        Returns:
            The stream before any final norm, as `residual`, of shape (layers, positions, width).

        Examples:
            >>> llm.activations("The capital of France is", layers=[0, 15]).residual.shape
            (2, 5, 576)
        """
        inspector = Inspector(self._client)
        read, chosen = inspector.read(text), inspector.layers(layers)
        return Activations(
            tokens=read.tokens,
            ids=list(map(int, read.ids)),
            layers=chosen,
            model=self.info,
            answer_start=read.answer_start,
            residual=read_stream(inspector, read, chosen),
        )

    @interrupts.watched()
    def lens(self, text: TextLike, track: str | int | None = None, *, layers: Layers = None) -> Lens:
        """The logit lens: what the model would say next if it stopped after each layer.

        Each layer's stream goes through the model's own final norm and unembedding. It needs transformers, llama.cpp
        or MLX.

        Args:
            text: A text, which is read as `score` reads it; or chat messages, token ids or a `Generation`.
            track: One token, as text or id, to follow at every position. By default, the token that comes next.
            layers: One layer or several, counted from 0. By default, all.

        Returns:
            That token's `logprobs`, of shape (layers, positions), and each cell's likeliest tokens.

        Examples:
            >>> lens = llm.lens("The capital of France is", track=" Paris")
            >>> lens.logprobs.shape, lens.top_tokens[-1, -1, 0]
            ((30, 5), ' Paris')
        """
        inspector = Inspector(self._client)
        tracked = None if track is None else inspector.one_token("track", track)
        return read_lens(inspector, inspector.read(text), inspector.layers(layers), tracked)

    @interrupts.watched()
    def attention(self, text: TextLike, layers: Layers = None) -> Attention:
        """Where each head looks, from each token. It needs transformers, llama.cpp or MLX.

        Args:
            text: A text, which is read as `score` reads it; or chat messages, token ids or a `Generation`.
            layers: One layer or several, counted from 0. By default, all.

        Returns:
            The `weights` after the softmax, of shape (layers, heads, positions, positions).

        Examples:
            >>> llm.attention("The capital of France is", layers=3).weights.shape
            (1, 9, 5, 5)
        """
        inspector = Inspector(self._client)
        read, chosen = inspector.read(text), inspector.layers(layers)
        return Attention(
            tokens=read.tokens,
            ids=list(map(int, read.ids)),
            layers=chosen,
            model=self.info,
            answer_start=read.answer_start,
            weights=read_attention(inspector, read, chosen),
        )

    @interrupts.watched()
    def patch(
        self,
        clean: TextLike,
        corrupted: TextLike,
        answer: str | int,
        foil: str | int,
        by: Literal["layer", "head"] = "layer",
        *,
        layers: Layers = None,
    ) -> Patching:
        """Activation patching: which pieces of the clean text's run bring its answer back to the corrupted text?

        It needs transformers, llama.cpp or MLX. After an interrupt, `last_patch` holds the effects so far.

        Args:
            clean: A text that leads to `answer`, in any form that `lens` takes.
            corrupted: A text with as many tokens, changed so that it does not.
            answer: The token that should come next, as text or id.
            foil: A wrong token to measure it against. The lead is the logit of `answer` minus that of `foil`.
            by: `"layer"` patches the stream that enters each block, one position at a time. `"head"` patches each
                head's output, at all positions.
            layers: One layer or several, counted from 0. By default, all.

        Returns:
            The `effects`, where 0 is the corrupted text's lead and 1 the clean text's.

        Examples:
            >>> texts = "The capital of France is", "The capital of Italy is"
            >>> effects = llm.patch(*texts, answer=" Paris", foil=" Rome", layers=0).effects
            >>> abs(effects).round(2).tolist()
            [[0.0, 0.0, 0.0, 1.0, 0.0]]
        """

        def store(result: Patching) -> None:
            self._last_patch = result

        return patch(Inspector(self._client), (clean, corrupted), (answer, foil), by, layers, store)

    @property
    def last_patch(self) -> Patching | None:
        """The latest result of `patch`. After an interrupt or an error, the effects that were not reached are NaN.

        Examples:
            >>> _ = llm.patch("The capital of France is", "The capital of Italy is", " Paris", " Rome", layers=0)
            >>> llm.last_patch.complete
            True
        """
        return self._last_patch

    @interrupts.watched()
    def direction(self, toward: Iterable[TextLike], away: Iterable[TextLike], layer: int | None = None) -> Direction:
        """The difference between two sets of texts in the residual stream, to steer with.

        Each text gives the mean of its stream over all positions but the first. It needs transformers, llama.cpp or
        MLX.

        Args:
            toward: Texts that have the quality, each in any form that `lens` takes.
            away: Texts that lack it, and are otherwise alike.
            layer: The block after which the stream is read, and later steered. By default, the middle one.

        Returns:
            The mean over `toward` minus the mean over `away`, not normalised.

        Examples:
            >>> joy = llm.direction(["What a lovely day!"], ["What a dreadful day!"], layer=15)
            >>> joy.vector.shape, joy.layer
            ((576,), 15)
        """
        return find_direction(Inspector(self._client), toward, away, layer)

    @interrupts.watched()
    def with_steering(self: Same, direction: Direction, strength: float = 1.0) -> Same:
        """A variant of this model that adds a direction to its stream, at every position.

        A variant shares its parent's weights, costs no load, and works wherever a model does. The parent is
        unchanged, and variants stack.

        Args:
            direction: From `direction`, on this model or the same one on another engine or quantization.
            strength: What the direction is multiplied by. Below 0, it steers the other way.

        Examples:
            >>> joy = llm.direction(["What a lovely day!"], ["What a dreadful day!"], layer=15)
            >>> llm.with_steering(joy, strength=2).info.changes
            ('steered at layer 15 × 2 (direction ...)',)
        """
        return variant_of(self, (checked_steering(Inspector(self._client), direction, strength),))

    @interrupts.watched()
    def with_adapter(
        self: Same,
        source: str | os.PathLike[str],
        scale: float = 1.0,
        *,
        revision: str | None = None,
        check_base: bool = True,
    ) -> Same:
        """A variant of this model with a LoRA adapter. It needs transformers (and peft), llama.cpp or MLX.

        The variant shares its parent's weights, and adds only the adapter's, until it is closed. The parent is
        unchanged, and variants stack. If the adapter has a tokenizer or a chat template, the variant uses them.

        Args:
            source: A folder or hub id, as peft or mlx-lm saves one, or a GGUF adapter. `"repo:name"` is a subfolder
                or a file of it.
            scale: What the adapter's change to the weights is multiplied by.
            revision: A branch, tag or commit of a hub adapter.
            check_base: Refuse an adapter that was trained on another model, even though its shapes fit.

        Examples:
            >>> import peft, transformers
            >>> model = transformers.AutoModelForCausalLM.from_pretrained(llm.info.source)
            >>> peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained("my-lora")
            >>> llm.with_adapter("my-lora", scale=0.5).info.changes
            ('adapter my-lora × 0.5 (...)',)
        """
        return with_adapter(self, source, scale, revision, check_base)

    @interrupts.watched()
    def without_heads(self: Same, heads: Iterable[tuple[int, int]]) -> Same:
        """A variant of this model in which some attention heads put out zeros.

        A variant shares its parent's weights, costs no load, and works wherever a model does. The parent is
        unchanged, and variants stack.

        Args:
            heads: Pairs of a layer and a head, both counted from 0.

        Examples:
            >>> llm.without_heads([(9, 6), (3, 0)]).info.changes
            ('without heads 3.0, 9.6',)
        """
        return variant_of(self, (checked_heads(Inspector(self._client), heads),))
