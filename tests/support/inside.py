"""What looking inside must give on every engine: the numbers of plain transformers with hooks, and GPT-2's results."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import nbkit
from tests.support.agreement import CHUNK, GREEDY, TOLERANCES, prompt, text
from tests.support.families import SHORT_CONTEXT, WINDOW
from tests.support.inside_reference import Reference
from tests.support.reference import ids_of, logprobs_of

GPT2 = "openai-community/gpt2"
LONG = prompt(max(2 * WINDOW, 4 * CHUNK, SHORT_CONTEXT) + 6)


class Tolerances(NamedTuple):
    stream: float
    """Relative to the length of the stream, at each layer and position."""
    attention: float
    logprobs: float


INSIDE_TOLERANCES = {
    "transformers": Tolerances(1e-4, 1e-4, TOLERANCES["transformers"]),
    "mlx": Tolerances(1e-4, 1e-4, TOLERANCES["mlx"]),
    "llama_cpp": Tolerances(1e-3, 1e-3, TOLERANCES["llama_cpp"]),
}


def tolerances(llm):
    return INSIDE_TOLERANCES[llm.info.backend]


def relative_error(stream, expected):
    assert stream.shape == expected.shape
    return (np.linalg.norm(stream - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def assert_close(values, expected, tolerance):
    """NaN equals only NaN."""
    assert np.shape(values) == np.shape(expected)
    np.testing.assert_allclose(values, expected, rtol=0, atol=tolerance)


def steered(llm, plain, layer, strength=1.0):
    """A variant with a random direction half as long as the stream, and the same change for `Reference`."""
    stream = plain.run(prompt(8)).stream[layer]
    vector = np.random.default_rng(layer).normal(0, stream.std() / 2, stream.shape[-1]).astype(np.float32)
    variant = llm.with_steering(nbkit.Direction(vector=vector, layer=layer), strength=strength)
    return variant, [(layer, strength * vector)]


def some_heads(plain):
    return sorted({(plain.attending[0], 0), (plain.attending[-1], plain.n_heads - 1)})


def check_patching(llm, plain, length, differs_at, by, layers=None):
    """The effects are compared in logits, of which they are a share."""
    clean, corrupted = prompt(length), prompt(length)
    corrupted[differs_at], corrupted[-2] = 200, 201
    runs = plain.run(clean), plain.run(corrupted)
    change = runs[0].logits[-1] - runs[1].logits[-1]
    answer, foil = int(change.argmax()), int(change.argmin())
    patching = llm.patch(clean, corrupted, answer, foil, by=by, layers=layers)
    leads, tolerance = [run.lead(answer, foil) for run in runs], tolerances(llm).logprobs
    assert_close([patching.clean_lead, patching.corrupted_lead], leads, tolerance)
    expected = plain.effects(clean, corrupted, answer, foil, by, layers) * (leads[0] - leads[1])
    assert_close(patching.effects * (patching.clean_lead - patching.corrupted_lead), expected, 2 * tolerance)
    assert np.nanmax(abs(expected)) > 2 * tolerance


class AgreesInside:
    """Needs the fixture `pair`, from `agreement.pairs`."""

    @pytest.fixture(scope="class")
    @staticmethod
    def plain(pair):
        return Reference(pair.model)

    def test_the_stream(self, pair, plain):
        for ids in (LONG, prompt(1)):
            assert (
                relative_error(pair.llm.activations(ids).residual, plain.run(ids).stream) < tolerances(pair.llm).stream
            )

    def test_the_lens(self, pair, plain):
        lens, tolerance = pair.llm.lens(LONG), tolerances(pair.llm).logprobs
        expected = plain.lens(plain.run(LONG).stream)
        assert_close(lens.logprobs[:, :-1], expected[:, range(len(LONG) - 1), LONG[1:]], tolerance)
        assert_close(lens.top_logprobs[..., 0], expected.max(-1), tolerance)

    def test_the_last_row_of_the_lens_is_the_score(self, pair):
        scores = logprobs_of(pair.llm.score(text(20)))[1:]
        assert_close(pair.llm.lens(text(20)).logprobs[-1, :-1], scores, tolerances(pair.llm).logprobs)

    def test_attention(self, pair, plain):
        assert_close(pair.llm.attention(LONG).weights, plain.run(LONG).attention, tolerances(pair.llm).attention)

    @pytest.mark.parametrize("place", [0, -1], ids=["block 0", "the last block"])
    def test_steering(self, pair, plain, place):
        variant, steering = steered(pair.llm, plain, range(len(plain.blocks))[place], strength=-1.5)
        self.check_variant(variant, pair, plain, steering=steering)

    def test_without_heads(self, pair, plain):
        self.check_variant(pair.llm.without_heads(some_heads(plain)), pair, plain, heads_off=some_heads(plain))

    def test_patching_by_layer(self, pair, plain):
        check_patching(pair.llm, plain, WINDOW + 8, WINDOW + 2, "layer")

    def test_patching_by_head(self, pair, plain):
        check_patching(pair.llm, plain, WINDOW + 8, CHUNK + 2, "head")

    def test_patching_a_long_text_from_its_first_token(self, pair, plain):
        check_patching(pair.llm, plain, len(LONG), 0, "head", plain.attending[-1:])

    def test_patching_a_variant(self, pair, plain):
        variant, steering = steered(pair.llm, plain, 0)
        with plain.changed(steering):
            check_patching(variant, plain, 8, 3, "layer")

    def test_variants_in_a_batch_beside_their_parent(self, pair, plain):
        variant, steering = steered(pair.llm, plain, 0)
        heads = some_heads(plain) if plain.attending else []
        models = [(pair.llm, ()), (variant, (steering,))]
        if heads:
            models += [(pair.llm.without_heads(heads), ((), heads)), (variant.without_heads(heads), (steering, heads))]
        started = [(llm.stream(prompt(n), **GREEDY), changes) for n in (CHUNK + 1, 6) for llm, changes in models]
        for stream, changes in started:
            with plain.changed(*changes) as model:
                replace(pair, model=model).check_greedy(stream.result())

    def check_variant(self, variant, pair, plain, **changes):
        """It scores, decodes and is looked into as it should; and its parent, on the same tokens, is as before."""
        with plain.changed(**changes) as model:
            changed = replace(pair, model=model)
            changed.check_scores(scores := variant.score(text(44)))
            changed.check_greedy(variant.generate(prompt(2 * CHUNK + 3), **GREEDY))
            stream = variant.activations(LONG).residual
            assert relative_error(stream, plain.run(LONG).stream) < tolerances(variant).stream
        unchanged = replace(pair, model=plain.model)
        unchanged.check_greedy(pair.llm.generate(prompt(2 * CHUNK + 3), **GREEDY))
        unchanged.check_scores(parent_scores := pair.llm.score(text(44)))
        assert ids_of(scores) == ids_of(parent_scores)
        assert logprobs_of(scores)[1:] != pair.close_to(logprobs_of(parent_scores)[1:])


class FindsGpt2Results:
    """Needs the fixture `gpt2`, an `LLM`. The results are from TransformerLens's demos, and Wang and others (2022)."""

    START = "<|endoftext|>"
    STORIES = (
        ("When John and Mary went to the shops,{} gave the bag to", " John", " Mary"),
        ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
        ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
        ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
    )

    def test_mary_has_70_percent(self, gpt2):
        lens = gpt2.lens(f"{self.START}After John and Mary went to the store, John gave a bottle of milk to")
        assert lens.targets[-1] == " Mary"
        assert lens.logprobs[-1, -1] == pytest.approx(np.log(0.7007), abs=tolerances(gpt2).logprobs)

    def test_mary_leads_john(self, gpt2):
        story = self.START + self.STORIES[0][0]
        patching = gpt2.patch(story.format(" John"), story.format(" Mary"), " Mary", " John", layers=0)
        assert patching.clean_lead == pytest.approx(3.337, abs=tolerances(gpt2).logprobs)
        assert patching.effects[0] == pytest.approx([float(at == 10) for at in range(15)], abs=0.01)

    def test_the_heads_that_find_the_name(self, gpt2):
        restored = np.zeros((12, 12))
        for story, *names in self.STORIES:
            for giver, receiver in (names, names[::-1]):
                texts = (self.START + story.format(name) for name in (giver, receiver))
                patching = gpt2.patch(*texts, answer=receiver, foil=giver, by="head")
                restored += patching.effects * (patching.clean_lead - patching.corrupted_lead)
        ranked = _ranked(restored)
        assert {(8, 10), (9, 9), (8, 6), (7, 3), (7, 9)} <= set(ranked[:7])
        assert set(ranked[-2:]) == {(10, 7), (11, 10)}

    def test_the_induction_heads(self, gpt2):
        half = np.random.default_rng(0).integers(1000, 10_000, 50).tolist()
        weights = gpt2.attention([50256, *half, *half]).weights
        second = np.arange(len(half) + 1, 2 * len(half) + 1)
        scores = weights[:, :, second, second - len(half) + 1].mean(-1)
        assert set(_ranked(scores)[:5]) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}


def _ranked(scores):
    """Each (layer, head), the highest first."""
    return sorted(np.ndindex(scores.shape), key=lambda head: -scores[head])
