"""A variant works wherever a model does. Its twin is a plain model with the same changes as hooks of the test's own."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import transformers

import nbkit
from nbkit import Direction, Generation, NbkitError
from nbkit.analysis.bench.isolation import LoadArgs
from nbkit.models.base import client_of, open_models
from nbkit.models.loading import load_in_context
from nbkit.simit import SIMIT, SIMITConfig
from tests.support import seeing
from tests.support.inside_reference import Reference
from tests.support.kernel import ROOT
from tests.support.scripted import LayeredEngine
from tests.views.test_views import Page

ONE, OTHER = (Direction(vector=np.random.default_rng(seed).normal(size=64), layer=0) for seed in (0, 1))
HEADS = [(1, 0)]
GREEDY = {"temperature": 0, "max_tokens": 6}
TEXT = "the sun set a thread one two bee see fee " * 12
FRAME = pd.DataFrame({"word": ["one", "two", "sunset"], "choices": [["bee", "see", "fee"]] * 3, "answer": list("ABC")})
CHAT = nbkit.Chat([{"role": role, "content": "one two"} for role in ("user", "assistant", "user")])
RED = seeing.circle("red")


def changed(llm):
    return llm.with_steering(ONE, 2).without_heads(HEADS)


def hooked(model):
    return Reference(model).changed([(0, 2 * ONE.vector)], HEADS)


@pytest.fixture(scope="module", params=["transformers", "llama_cpp", "mlx"])
def parent(request, tiny_folder):
    with nbkit.load(tiny_folder, backend=request.param, quant="f32") as llm:
        yield llm


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with nbkit.load(tiny_folder) as model:
        yield model


@pytest.fixture(scope="module")
def twin(tiny_folder, tiny_tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    with hooked(model) as model, nbkit.load(model, tokenizer=tiny_tokenizer) as llm:
        yield llm


def logprobs(*results):
    return [token.logprob for result in results for token in result.tokens if token.logprob is not None]


def batch(model):
    return logprobs(*model.generate_batch(["one", "one two", "sunset"], **GREEDY))


USES = {
    "chat": lambda m: logprobs(m.generate(CHAT, **GREEDY)),
    "stream": lambda m: [token.logprob for token in m.stream("one", **GREEDY)],
    "batch": batch,
    "score": lambda m: logprobs(m.score("one two", prompt="bee", echo=True)),
    "choices": lambda m: np.log(list(m.generate("one", choices=["bee see", "two", "sun"]).choice_probs.values())),
    "regex": lambda m: logprobs(m.generate("one", regex="[a-c]{4}", **GREEDY)),
    "draft": lambda m: logprobs(m.generate(TEXT, raw=True, draft=True, regex=f"({TEXT[:41]})+", **GREEDY)),
    "branch": lambda m: logprobs(m.branch(m.generate("one", **GREEDY), 2, "sun")),
    "perplexity": lambda m: [np.log(nbkit.perplexity(m, TEXT, window=32, stride=16).perplexity)],
    "map": lambda m: np.log(m.map(FRAME, "{{word}}", **GREEDY)["confidence"].to_numpy()),
    "evaluate": lambda m: np.log(nbkit.evaluate(m, FRAME, "{{word}}").to_frame()["p_A"].to_numpy()),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_gives_its_twins_numbers_and_the_parent_keeps_its_own(parent, twin, use):
    before, expected = list(use(parent)), pytest.approx(list(use(twin)), abs=0.02)
    assert list(use(changed(parent))) == expected != before
    assert list(use(parent)) == pytest.approx(before, abs=1e-3)


def test_it_runs_in_a_batch_beside_its_parent_and_counts_its_own_requests(parent, twin):
    variant, options = changed(parent), {**GREEDY, "min_tokens": 20, "max_tokens": 20}
    expected = [logprobs(model.generate(TEXT, **options)) for model in (parent, twin)]
    finished = parent.stats.finished
    runs = [model.submit(TEXT, **options) for model in (parent, variant) * 3]
    for run, own in zip(runs, expected * 3, strict=True):
        assert logprobs(run.result()) == pytest.approx(own, abs=0.02)
    assert (parent.stats.finished - finished, variant.stats.finished, variant.stats.generated_tokens) == (3, 3, 60)
    assert variant.stats.cache_tokens == parent.stats.cache_tokens > 0
    assert (variant.last.model, parent.last.model) == (variant.info, parent.info)


def test_after_others_it_repeats_its_numbers_to_the_last_bit(parent):
    models = [parent, changed(parent), parent.with_steering(OTHER)]

    def numbers():
        answers = (model.generate(TEXT, **GREEDY) for model in models)
        return logprobs(*answers), parent.direction([TEXT], ["one two"]).vector.tolist()

    first = numbers()
    nbkit.compare(dict(zip("abc", models, strict=True)), text=TEXT[5:])
    models[1].lens(TEXT[9:])
    assert numbers() == first


def test_compare_gives_the_divergence_of_its_twin(parent, twin, llm):
    found = nbkit.compare({"plain": parent, "variant": changed(parent)}, text=TEXT).readings[1].kl[1:]
    assert found == pytest.approx(nbkit.compare({"plain": llm, "twin": twin}, text=TEXT).readings[1].kl[1:], abs=0.02)
    assert np.mean(found) > 0.1


def test_a_branch_says_whose_numbers_it_keeps():
    llm, options = LayeredEngine().llm(), {"max_tokens": 9, "temperature": 0}
    one, other = (llm.with_steering(Direction(vector=[value] * 4, layer=1)) for value in (1, 2))
    first = one.branch(llm.generate("abc", **options), 2, "z")
    plain = f"The numbers of the first 2 tokens are from {llm.info}."
    assert first.notes == one.branch(first, 5, "z").notes == (plain,)
    assert other.branch(first, 5, "z").notes == (plain, f"The numbers of tokens 3 to 5 are from {one.info}.")
    assert one.branch(other.branch(first, 5, "z"), 4, "z").notes == (plain,)
    assert llm.branch(first, 2, "z").notes == other.branch(first, 0, "z").notes == ()


VIEWS = {
    "answer": lambda m: m.generate("one", **GREEDY),
    "scores": lambda m: m.score("one two"),
    "perplexity": lambda m: nbkit.perplexity(m, "one two"),
    "evaluation": lambda m: nbkit.evaluate(m, FRAME, "{{word}}"),
    "comparison": lambda m: nbkit.compare({"a": m, "b": m}, text="one two"),
}


@pytest.mark.parametrize("result_of", VIEWS.values(), ids=VIEWS)
def test_a_view_tells_two_directions_apart_even_after_pickling(llm, result_of):
    one, other = (llm.with_steering(direction) for direction in (ONE, OTHER))
    bundle = pickle.loads(pickle.dumps(result_of(one)))._repr_mimebundle_()
    for text in (Page(bundle["text/html"]).text, bundle["text/plain"]):
        assert (one.info.changes[0] in text, other.info.changes[0] in text) == (True, False)


def test_equal_variants_have_equal_names_and_others_do_not(llm):
    assert changed(llm).info == changed(llm).info != llm.with_steering(OTHER, 2).without_heads(HEADS).info
    words = r"tiny llama, steered at layer 0 × 2 \(direction [0-9a-f]{6}\), without head 1\.0"
    assert re.fullmatch(words, changed(llm).info.label)
    assert "without head 1.0" in repr(changed(llm))
    (engine := LayeredEngine()).LAYERS = 6
    heads = [(layer, head) for layer in range(6) for head in range(2)]
    with engine.llm() as deep:
        assert deep.without_heads(heads[1:]).info != deep.without_heads(heads[:-1]).info


def test_a_saved_answer_keeps_what_its_variant_changed(llm, tmp_path):
    path = tmp_path / "answer.json"
    assert Generation.load(ROOT / "tests/data/generation-v3.json").model.changes == ()
    (variant := changed(llm)).generate("one", **GREEDY).save(path)
    stored, loaded = json.loads(path.read_text()), Generation.load(path)
    assert (stored["version"], loaded.model) == (4, variant.info)
    assert variant.branch(loaded, 2, "sun").notes == ()
    for damaged in ("steered", [1]):
        path.write_text(json.dumps({**stored, "model": {**stored["model"], "changes": damaged}}))
        with pytest.raises(NbkitError, match="is damaged"):
            Generation.load(path)


def test_load_refuses_a_model_and_never_drops_its_changes(llm):
    with pytest.raises(NbkitError, match=r"tiny llama is an nbkit model already.* its source\.$"):
        nbkit.load(llm)
    with pytest.raises(NbkitError, match=r"without head 1\.0 is an nbkit model already.* make the variant"):
        nbkit.load(changed(llm), n_ctx=64)


def test_closing(tiny_folder):
    with nbkit.load(tiny_folder) as llm:
        with llm.with_steering(ONE, 2) as steered:
            both = steered.without_heads(HEADS)
        assert [model in open_models() for model in (llm, steered, both)] == [True, False, True]
        assert batch(both) == pytest.approx(batch(changed(llm)), abs=1e-3)
    assert both not in open_models()
    with pytest.raises(NbkitError, match=r"tiny llama has been closed\. Load it again, and remake the variant"):
        both.generate("one")


def test_bench_times_the_variant_in_a_process_of_its_own(llm):
    variant = changed(llm)
    result = nbkit.bench(variant, prompt_tokens=8, new_tokens=2, repeats=1)
    (row,) = result.rows  # its `model` is what that process ran
    assert (row.name, row.model, row.error, result.notes) == (variant.info.label, variant.info, None, [])
    assert (row.peak_memory_bytes > 0, row.n_threads > 0, variant.stats.finished) == (True, True, 0)


def test_bench_names_each_variant():
    llm = LayeredEngine().llm()
    models = [llm, *(llm.with_steering(Direction(vector=[value] * 4, layer=1)) for value in (1, 2))]
    frame = nbkit.bench(models, prompt_tokens=8, new_tokens=2, repeats=1).to_frame()
    assert frame["model"].tolist() == [model.info.label for model in models]
    assert frame["engine"].nunique() == 3


def test_another_process_gets_the_variant_itself(llm, twin):
    client = client_of(changed(llm))
    sent = pickle.loads(pickle.dumps(LoadArgs(*client.root.loaded_as, client.context)))
    with load_in_context(*sent) as again:
        assert batch(again) == pytest.approx(batch(twin), abs=1e-3)


@pytest.fixture(scope="module")
def vlms(tmp_path_factory):
    """The parent, its variant and the twin."""
    model, processor = seeing.saved_model("llava", folder := tmp_path_factory.mktemp("llava"))
    with (
        hooked(model) as model,
        nbkit.load(model, tokenizer=processor) as twin,
        nbkit.load(folder, max_image_pixels=300_000) as vlm,
    ):
        yield vlm, changed(vlm), twin


def test_an_answer_about_an_image_and_its_occlusion_are_the_twins(vlms):
    answers = [model.generate([RED, "What?"], **GREEDY) for model in vlms]
    assert logprobs(answers[1]) == pytest.approx(logprobs(answers[2]), abs=1e-3) != logprobs(answers[0])
    plain, found, expected = (model.occlusion(answers[1], grid=2) for model in vlms)
    assert np.allclose(found.token_drops, expected.token_drops, atol=1e-3)
    assert not np.allclose(found.token_drops, plain.token_drops, atol=1e-2)
    assert vlms[1].info.engine in found._repr_mimebundle_()["text/plain"]


def test_it_keeps_its_parents_limit_on_images(vlms):
    with pytest.raises(NbkitError, match="300,000"):
        vlms[1].generate([seeing.circle("red", size=(800, 800)), "What?"])


def test_simit_answers_with_it_and_tunes_anew_for_another(vlms):
    vlm, variant, twin = vlms
    config = SIMITConfig(k_max=0, max_tokens=4)
    simit, expected = SIMIT(variant, config), SIMIT(twin, config).answer(RED, "What?")
    result = simit.answer(RED, "What?")
    assert (result.answer, result.p0) == (expected.answer, pytest.approx(expected.p0, rel=1e-3))
    assert variant.info.engine in result._repr_mimebundle_()["text/plain"]
    frame, asked = pd.DataFrame({"image": [RED] * 2, "question": ["One?", "Two?"], "answer": "yes"}), []
    for model in (changed(vlm), changed(vlm), vlm.with_steering(ONE, 2 + 1e-6).without_heads(HEADS)):
        simit.vlm, simit.config = model, config
        simit.tune(frame, trials=1)
        asked.append(model.stats.finished)
    assert asked[0] == asked[2] > asked[1]
