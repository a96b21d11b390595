"""Llamas that nbkit cannot read in whole or in part. A model's `model_file` takes one of these as its `Model`."""

import mlx.core as mx
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs
KEPT_KEYS = 8


class Looped(llama.Model):
    """Runs its first block once more."""

    def __call__(self, inputs, cache):
        stream = self.layers[0](self.model.embed_tokens(inputs))
        return llama.Model.__call__(self, inputs, cache, stream)


class Rescaled(llama.Model):
    """Changes the stream between two blocks."""

    def __call__(self, inputs, cache):
        stream = self.model.embed_tokens(inputs)
        for block, own in zip(self.layers, cache, strict=True):
            stream *= 2
            stream = block(stream, "causal", own)
        return self.lm_head(self.model.norm(stream))


class Shortcut(llama.Model):
    """Its logits come from more than the last block."""

    def __call__(self, inputs, cache):
        return llama.Model.__call__(self, inputs, cache) + self.lm_head(self.model.embed_tokens(inputs))


class _Indirect(llama.Attention):
    def __call__(self, *args):
        return llama.Attention.__call__(self, *args)


class Indirect(llama.Model):
    """Its last block's attention is one call further down."""

    def __init__(self, args):
        llama.Model.__init__(self, args)
        self.layers[-1].self_attn = _Indirect(args)


class _Forgetful(llama.Attention):
    def __call__(self, x, mask, cache):
        projections = self.q_proj, self.k_proj, self.v_proj
        queries, *new = (mx.unflatten(each(x), -1, (self.n_heads, -1)).swapaxes(1, 2) for each in projections)
        keys, values = (each[:, :, -KEPT_KEYS:] for each in cache.update_and_fetch(*new))
        output = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.scale)
        return self.o_proj(output.swapaxes(1, 2).flatten(2))


class Forgetful(llama.Model):
    """Its last block attends to some of the keys."""

    def __init__(self, args):
        llama.Model.__init__(self, args)
        self.layers[-1].self_attn = _Forgetful(args)
