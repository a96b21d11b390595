"""Attribution on real models, against a plain loop over transformers."""

import numpy as np
import pytest
import torch
import transformers

import nbkit
from tests.support import planted, seeing
from tests.support.inside import GPT2
from tests.support.kernel import ROOT
from tests.support.reference import SMOL, ids_of, logprobs

PARTS = ["Be brief.", "My cat is Biscuit.", "Noted.", "My dog is Pepper.", "It rains.", "What is my cat called?"]
CHAT = [
    {"role": "user", "content": PARTS[1]},
    {"role": "assistant", "content": PARTS[2]},
    {"role": "user", "content": "{} {}\n\n{}".format(*PARTS[3:])},
]
GREEDY = {"temperature": 0, "max_tokens": 6}


def without(text, removed):
    for part in removed:
        text = text.replace(part, "")
    return text


def plain_loop(score, parts):
    """Each token's drops, and `alone`. `score` gives the answer's logprobs with some parts removed."""
    whole, nothing = score([]), score(parts)
    drops = [whole - score([part]) for part in parts]
    return np.array(drops), [(score([other for other in parts if other != part]) - nothing).sum() for part in parts]


def after(model, ids, answer):
    return np.array(logprobs(model, ids + answer)[len(ids) - 1 :])


def assert_equal(why, expected, tolerance=0.002):
    drops, alone = expected
    assert why.token_drops == pytest.approx(drops, abs=tolerance)
    assert why.drops == pytest.approx(drops.sum(axis=1), abs=tolerance)
    assert why.alone == pytest.approx(alone, abs=tolerance)
    assert why.drops.max() > 1


@pytest.fixture(scope="module")
def llm():
    with nbkit.load(SMOL, dtype="float32") as model:
        yield model


@pytest.fixture(scope="module")
def chatted(llm, reference, tokenizer):
    gen = llm.generate(CHAT, system=PARTS[0], **GREEDY)

    def score(removed):
        messages = [{"role": "system", "content": PARTS[0]}, *CHAT]
        changed = [{**each, "content": without(each["content"], removed)} for each in messages]
        ids = tokenizer.apply_chat_template(changed, add_generation_prompt=True, return_dict=False)
        return after(reference, ids, ids_of(gen))

    return gen, plain_loop(score, PARTS)


def test_a_chat_that_was_saved(llm, chatted, tmp_path):
    gen, expected = chatted
    gen.save(tmp_path / "a.json")
    why = llm.attribute(nbkit.Generation.load(tmp_path / "a.json"))
    assert why.parts == PARTS
    assert_equal(why, expected)
    assert why.token_logprobs == pytest.approx([token.logprob for token in gen.tokens], abs=1e-3)
    assert why.to_frame()["role"].tolist() == ["system", "user", "assistant", "user", "user", "user"]


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"backend": "mlx"}, 0.002), ({"backend": "llama_cpp", "quant": "f32"}, 0.05)], ids=str
)
def test_other_engines(chatted, options, tolerance):
    with nbkit.load(SMOL, **options, **{"dtype": "float32"} if "quant" not in options else {}) as model:
        assert_equal(model.attribute(chatted[0]), chatted[1], tolerance)


def test_a_server(chatted, llama_server):
    """It runs Q8_0."""
    with nbkit.load(llama_server) as served:
        assert_equal(served.attribute(chatted[0]), chatted[1], tolerance=0.8)
        own = served.generate(CHAT, system=PARTS[0], **GREEDY)
        assert served.attribute(own, parts=[PARTS[3], PARTS[1]]).drops.argmax() == 1


def test_the_words_of_a_base_model_with_no_opening_token():
    text, model = "Rex is a parrot. Rex: one", transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    encode = transformers.AutoTokenizer.from_pretrained(GPT2).encode
    with nbkit.load(GPT2) as gpt2:
        why = gpt2.attribute(gen := gpt2.generate(text, **GREEDY), parts="words")
    assert why.parts == ["Rex", " is", " a", " parrot.", " Rex:", " one"]

    def score(removed):
        kept = "".join(word for number, word in enumerate(why.parts) if number not in removed)
        return after(model, encode(kept or "<|endoftext|>"), ids_of(gen))

    assert_equal(why, plain_loop(score, range(6)))


def test_an_image_is_a_part():
    picture, question = seeing.circle("red"), "What colour is the circle?"
    with nbkit.load(seeing.SMOLVLM, dtype="float32") as vlm:
        why = vlm.attribute(gen := vlm.generate(question, images=picture, temperature=0, max_tokens=2))
    assert why.parts == ["[image 1]", question]
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing.SMOLVLM, dtype=torch.float32)
    processor = transformers.Idefics3Processor.from_pretrained(seeing.SMOLVLM)  # mlx-vlm replaces AutoProcessor
    blind = [{"role": "user", "content": [{"type": "text", "text": question}]}]
    ids = processor.tokenizer.encode(processor.apply_chat_template(blind, add_generation_prompt=True))
    lost = sum(token.logprob for token in gen.tokens) - after(model, ids, ids_of(gen)).sum()
    assert why.drops[0] == pytest.approx(lost, abs=0.002)
    assert why.sources["source"].tolist()[0] in why.parts
    assert "data:image/" in why._repr_mimebundle_()["text/html"]


def test_a_file_of_the_first_release(llm):
    gen = nbkit.Generation.load(ROOT / "tests/data/0.1.0/generation.json")
    why = llm.attribute(gen)
    assert why.parts
    assert all(part in gen.prompt and "<|" not in part and "SmolLM" not in part for part in why.parts)
    assert why.token_logprobs == pytest.approx([token.logprob for token in gen.tokens], abs=0.01)


def test_a_planted_fact_ranks_first():
    with nbkit.load("HuggingFaceTB/SmolLM2-360M-Instruct", backend="llama_cpp", quant="q8_0") as model:
        found = 0
        for fact, prompt in planted.prompts():
            why = model.attribute(model.generate(prompt, temperature=0, max_tokens=20))
            found += why.parts[why.drops[:10].argmax()] == fact
    assert found >= 9
