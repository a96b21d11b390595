"""Results of looking inside, made of random numbers, in any size and with any tokens."""

import numpy as np

import nbkit

WORDS = ["<|im_start|>", "When", " John", " and", " Mary", " went", "\n\n", " internationally", ",", " John", " $", "$"]


def common(tokens=WORDS, layers=range(4), **changes):
    ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    model = nbkit.ModelInfo(source="owner/tiny", backend="scripted")
    return {
        "tokens": list(tokens),
        "ids": [ids[each] for each in tokens],
        "layers": tuple(layers),
        "model": model,
    } | changes


def _media(about):
    return np.array(about["tokens"]) == "[media]"


def lens(track=None, **about):
    about, random = common(**about), np.random.default_rng(0)
    tokens, shape = about["tokens"], (len(about["layers"]), len(about["tokens"]))
    top_ids = random.integers(len(tokens), size=(*shape, 5))
    top_logprobs = -np.sort(-np.log(random.dirichlet([0.3] * 8, shape)))[..., :5]
    arrays = {
        "logprobs": (top_logprobs[..., 4] - 1, np.nan),
        "ranks": (random.integers(6, 50_000, shape), 0),
        "entropy": (random.uniform(0, 5, shape), np.nan),
        "top_tokens": (np.array(tokens, object)[top_ids], ""),
        "top_ids": (top_ids, -1),
        "top_logprobs": (top_logprobs, np.nan),
    }
    for array, absent in arrays.values():
        array[:, _media(about)] = absent
    targets = [track] * len(tokens) if track else [*tokens[1:], tokens[0]]
    return nbkit.Lens(**about, targets=targets, track=track, **{name: pair[0] for name, pair in arrays.items()})


def attention(heads=3, *, alike=False, **about):
    """With `alike`, all heads share one array, so that any size fits in memory."""
    about = common(**about)
    shape = len(about["layers"]), heads, *[len(about["tokens"])] * 2
    weights = np.tril(np.random.default_rng(0).random(shape[2:] if alike else shape, np.float32) ** 8 + 1e-9)
    weights /= weights.sum(axis=-1, keepdims=True)
    weights[..., _media(about), :] = np.nan
    return nbkit.Attention(**about, weights=np.broadcast_to(weights, shape) if alike else weights)


def patching(heads=None, **about):
    """By head, if there are `heads`. The texts differ in their third token."""
    about = common(**about)
    tokens = about["tokens"]
    effects = np.random.default_rng(0).normal(0, 0.2, (len(about["layers"]), heads or len(tokens)))
    return nbkit.Patching(
        **about,
        clean_tokens=[*tokens[:2], " Paul", *tokens[3:]][: len(tokens)],
        by="head" if heads else "layer",
        answer=tokens[-1],
        foil=tokens[0],
        effects=effects,
        clean_lead=3.0,
        corrupted_lead=-2.0,
    )


def activations(**about):
    about = common(**about)
    residual = np.random.default_rng(0).lognormal(2, 2, (len(about["layers"]), len(about["tokens"]), 4))
    residual[:, _media(about)] = np.nan
    return nbkit.Activations(**about, residual=residual.astype(np.float32))
