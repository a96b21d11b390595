"""Expected values for looking inside: plain transformers in float32, with hooks on modules that are named here."""

import copy
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch


class Names(NamedTuple):
    blocks: str = "model.layers"
    attention: str = "self_attn"
    projection: str = "o_proj"
    norm: str = "model.norm"


_WRAPPED = Names("model.language_model.layers", norm="model.language_model.norm")
_GPT = Names("transformer.h", "attn", "c_proj", "transformer.ln_f")
_NAMES = {
    **dict.fromkeys(["mistral3", "qwen3_5", "gemma3", "gemma4", "llava", "qwen2_vl"], _WRAPPED),
    **dict.fromkeys(["bloom", "falcon"], _GPT._replace(attention="self_attention", projection="dense")),
    "idefics3": Names("model.text_model.layers", norm="model.text_model.norm"),
    "gpt2": _GPT,
    "gptj": _GPT._replace(projection="out_proj"),
    "gpt_neo": _GPT._replace(attention="attn.attention", projection="out_proj"),
    "gpt_neox": Names("gpt_neox.layers", "attention", "dense", "gpt_neox.final_layer_norm"),
    "opt": Names("model.decoder.layers", projection="out_proj", norm="model.decoder.final_layer_norm"),
    "phi": Names(projection="dense", norm="model.final_layernorm"),
    "mamba": Names("backbone.layers", norm="backbone.norm_f"),
    "lfm2": Names(projection="out_proj", norm="model.embedding_norm"),
    "nemotron_h": Names(attention="mixer", norm="model.norm_f"),
}


@dataclass
class Run:
    entering: np.ndarray
    """(layers, positions, width), before each block."""
    stream: np.ndarray
    """(layers, positions, width), after each block."""
    heads: dict
    """By layer: (positions, heads, head width)."""
    attention: np.ndarray
    """(layers, heads, positions, positions), NaN for a layer without attention."""
    logits: np.ndarray
    """(positions, vocabulary)."""

    def lead(self, answer, foil):
        return float(self.logits[-1, answer] - self.logits[-1, foil])


class Reference:
    """Works on its own copy of the model, with eager attention."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).eval()
        self.model.set_attn_implementation("eager")
        self.settings = self.model.config.get_text_config()
        self._names = names = _NAMES.get(model.config.model_type, Names())
        self.blocks = self.model.get_submodule(names.blocks)
        self.attending = [
            layer
            for layer, block in enumerate(self.blocks)
            if f"{names.attention}.{names.projection}" in dict(block.named_modules())
        ]
        self.n_heads = self.settings.num_attention_heads if self.attending else 0

    @contextmanager
    def changed(self, steering=(), heads_off=()):
        """`steering` has pairs of a layer and a vector, and `heads_off` of a layer and a head."""
        with ExitStack() as hooks:
            for layer, vector in steering:
                hooks.enter_context(self.blocks[layer].register_forward_hook(partial(_add, torch.tensor(vector))))
            for layer, head in heads_off:
                hooks.enter_context(self._setting_head(layer, head, 0.0))
            yield self.model

    def run(self, ids, steering=(), heads_off=(), **inputs):
        entering, stream, heads = [], [], {}
        attention = np.full((len(self.blocks), self.n_heads, len(ids), len(ids)), np.nan, np.float32)

        def keep_heads(layer, _, args):
            heads[layer] = args[0][0].reshape(len(ids), self.n_heads, -1).numpy().copy()

        def keep_weights(layer, _, __, output):
            attention[layer] = output[1][0].numpy()

        with self.changed(steering, heads_off), ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda _, args: entering.append(_row(args))))
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: stream.append(_row(output))))
            for layer in self.attending:
                hooks.enter_context(self._attention(layer).register_forward_hook(partial(keep_weights, layer)))
                hooks.enter_context(self._projection(layer).register_forward_pre_hook(partial(keep_heads, layer)))
            logits = self._logits(ids, **inputs)
        return Run(np.stack(entering), np.stack(stream), heads, attention, logits)

    @torch.no_grad()
    def lens(self, stream):
        """The logprobs that any array of streams gives, over a last axis of the vocabulary."""
        normed = self.model.get_submodule(self._names.norm)(torch.tensor(stream))
        if narrowing := getattr(self.model.get_decoder(), "project_out", None):  # OPT's
            normed = narrowing(normed)
        logits = self.model.get_output_embeddings()(normed)
        logits = logits * getattr(self.settings, "logit_scale", 1) / getattr(self.settings, "logits_scaling", 1)
        if cap := getattr(self.settings, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits.double().log_softmax(-1).numpy()

    def effects(self, clean, corrupted, answer, foil, by, layers=None):
        """One forward pass a piece. Before the texts part there is nothing to patch, so the effect is 0."""
        source, base = self.run(clean), self.run(corrupted).lead(answer, foil)
        layers = range(len(self.blocks)) if layers is None else layers
        leads = np.full((len(layers), self.n_heads if by == "head" else len(clean)), np.nan)
        for row, column in np.ndindex(leads.shape):
            layer = layers[row]
            if by == "layer" and clean[: column + 1] == corrupted[: column + 1]:
                leads[row, column] = base
            elif by == "layer" or layer in self.attending:
                with self._patching(source, by, layer, column):
                    last = self._logits(corrupted)[-1]
                leads[row, column] = last[answer] - last[foil]
        return (leads - base) / (source.lead(answer, foil) - base)

    def _patching(self, source, by, layer, column):
        if by == "head":
            return self._setting_head(layer, column, torch.tensor(source.heads[layer][:, column]))

        def replace(_, args):
            stream = args[0].clone()
            stream[0, column] = torch.tensor(source.entering[layer, column])
            return stream, *args[1:]

        return self.blocks[layer].register_forward_pre_hook(replace)

    def _setting_head(self, layer, head, values):
        def replace(_, args):
            outputs, width = args[0].clone(), args[0].shape[-1] // self.n_heads
            outputs[..., head * width : (head + 1) * width] = values
            return outputs

        return self._projection(layer).register_forward_pre_hook(replace)

    def _attention(self, layer):
        return self.blocks[layer].get_submodule(self._names.attention)

    def _projection(self, layer):
        return self._attention(layer).get_submodule(self._names.projection)

    @torch.no_grad()
    def _logits(self, ids, **inputs):
        return self.model(**{"input_ids": torch.tensor([ids]), **inputs}, use_cache=False).logits[0].numpy()


def _add(vector, _, __, output):
    return (output[0] + vector, *output[1:]) if isinstance(output, tuple) else output + vector


def _row(value):
    return (value[0] if isinstance(value, tuple) else value)[0].numpy().copy()
