"""Images and sound in prompts, on tiny random models, against transformers' own numbers."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import nbkit
from nbkit import Generation, NbkitError
from nbkit.models.base import client_of
from tests.support import seeing
from tests.support.kernel import ROOT
from tests.support.reference import ids_of, logprobs_of
from tests.support.scripted import CHAT, saying
from tests.support.seeing import circle

RED, BLUE = circle("red"), circle("blue")
GREEDY = {"temperature": 0, "max_tokens": 5}
UNTILED = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    return folder, *seeing.saved_model("idefics3", folder)


@pytest.fixture(scope="module", params=["transformers", "mlx"])
def vlm(request, small):
    with nbkit.load(small[0], backend=request.param) as model:
        yield model


def assert_matches(generation, model, inputs):
    ids, logprobs = seeing.greedy(model, inputs, len(generation.tokens))
    assert (generation.prompt_ids, ids_of(generation)) == (inputs["input_ids"][0].tolist(), ids)
    assert logprobs_of(generation) == pytest.approx(logprobs, abs=2e-3)


def forced(model, inputs, ids):
    """The logprobs of `ids` after the inputs, from one forward pass."""
    whole = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
    with torch.no_grad():
        rows = model(**{**inputs, "input_ids": whole, "attention_mask": None}).logits[0, -len(ids) - 1 : -1]
    return rows.double().log_softmax(-1)[range(len(ids)), ids].numpy()


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3"])
def test_a_16_bit_checkpoint_gives_float32_numbers_from_less_memory(family, tmp_path):
    model, processor = seeing.saved_model(family, tmp_path)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    with nbkit.load(tmp_path) as vlm:
        generation = vlm.generate([RED, "What?"], **GREEDY)
        assert client_of(vlm).engine_runner().weight_bytes < sum(weight.nbytes for weight in model.parameters())
    options = UNTILED if family == "idefics3" else {}
    assert_matches(generation, model, seeing.inputs_for(processor, [RED, "What?"], **options))


def test_images_between_texts(vlm, small):
    parts = ["Is ", RED, " like\n", BLUE, "?"]
    generation = vlm.generate(parts, **GREEDY)
    assert isinstance(vlm, nbkit.VLM)
    assert_matches(generation, small[1], seeing.inputs_for(small[2], parts, **UNTILED))
    assert (generation.config.detail, generation.images) == ("low", [RED, BLUE])
    assert "low detail" in generation.heatmap().text


def test_beam_search_after_an_image(vlm, small):
    inputs = seeing.inputs_for(small[2], [RED, "What?"], **UNTILED)
    wanted = small[1].generate(**inputs, num_beams=3, num_return_sequences=3, max_new_tokens=4)[:, -4:]
    assert list(map(ids_of, vlm.generate([RED, "What?"], beams=3, max_tokens=4).beams)) == wanted.tolist()


def test_high_detail_is_the_processors_own_tiling(small):
    strip = RED.resize((512, 100))
    with nbkit.load(small[0]) as vlm:
        generation = vlm.generate("Hm?", images=strip, detail="high", **GREEDY)
    assert_matches(generation, small[1], seeing.inputs_for(small[2], [strip, "Hm?"]))
    assert generation.profile.prompt_tokens > 300


def test_a_cached_prefix_never_stands_in_for_another_image(vlm):
    first, other, again, second = (
        vlm.generate(question, images=image, **GREEDY)
        for image, question in [(RED, "What?"), (BLUE, "What?"), (RED.copy(), "What?"), (RED, "Where?")]
    )
    assert logprobs_of(first) == logprobs_of(again) != logprobs_of(other)
    assert other.profile.cached_tokens < 10 < 64 < second.profile.cached_tokens


def test_an_image_is_encoded_once_whatever_comes_between(small, monkeypatch):
    monkeypatch.setattr("nbkit.decoding.multimodal._MAX_TILES", 1)
    kind, calls = type(small[1].model.vision_model), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **options: calls.append(1) or forward(*args, **options))
    with nbkit.load(small[0]) as vlm:
        for prompt in ([RED, BLUE, "a"], "b", ["first text", BLUE, RED]):
            vlm.generate(prompt, max_tokens=1)
    assert len(calls) == 2


def test_scores_choices_and_branches_see_the_image(vlm, small):
    inputs = seeing.inputs_for(small[2], [RED, "Colour?"], **UNTILED)
    scores = vlm.score(" red circle", prompt="Colour?", images=RED)
    assert logprobs_of(scores) == pytest.approx(forced(small[1], inputs, ids_of(scores)), abs=2e-3)
    odds = [vlm.generate("Colour?", images=each, choices=["red", "blue"]).choice_probs["red"] for each in (RED, BLUE)]
    assert math.log(odds[0]) != pytest.approx(math.log(odds[1]), rel=1e-3)
    answer = vlm.generate("Colour?", images=RED, **GREEDY)
    vlm.generate("Colour?", images=BLUE, max_tokens=1)
    branch = vlm.branch(pickle.loads(pickle.dumps(answer)), 2, 500)
    assert logprobs_of(branch) == pytest.approx(forced(small[1], inputs, ids_of(branch)), abs=2e-3)


def test_a_batch_about_several_images_equals_single_answers(vlm):
    prompts = [[RED, "One?"], [BLUE, "One?"], "No image", [RED, "Another, longer question?"]]
    alone = [vlm.generate(prompt, **GREEDY) for prompt in prompts]
    one, other = vlm.generate_batch(["A?", "B?"], images=RED, max_tokens=1)
    assert one.images[0] is other.images[0]
    for together, single in zip(vlm.generate_batch(prompts, **GREEDY), alone, strict=True):
        assert logprobs_of(together) == pytest.approx(logprobs_of(single), abs=2e-3)


def test_an_occlusion_map_is_the_logprob_lost_under_each_cover(small):
    with nbkit.load(small[0]) as vlm:
        answer = vlm.generate("Colour?", images=RED, **GREEDY)
        result = vlm.occlusion(answer, grid=(1, 2))
        for bad, cause in [({"grid": 17}, "grid"), ({"image": 1}, "image")]:
            with pytest.raises(NbkitError, match=cause):
                vlm.occlusion(answer, **bad)
        with pytest.raises(NbkitError, match="no image"):
            vlm.occlusion(vlm.generate("Hi", max_tokens=1))
    covered = np.array(RED)
    covered[:, 256:] = 255
    inputs = seeing.inputs_for(small[2], [nbkit.open_image(covered), "Colour?"], **UNTILED)
    lost = sum(logprobs_of(answer)) - forced(small[1], inputs, ids_of(answer)).sum()
    assert result.drops[0, 1] == pytest.approx(lost, abs=5e-3)
    assert abs(lost) > 0.02
    assert result.to_frame()[["x", "width", "height"]].values.tolist() == [[0, 256, 384], [256, 256, 384]]


def test_a_saved_answer_keeps_its_images_and_can_be_branched(vlm, tmp_path):
    answer = vlm.generate("What?", images=[RED, BLUE], **GREEDY)
    answer.save(tmp_path / "a.json")
    loaded = Generation.load(tmp_path / "a.json")
    assert loaded == answer
    assert ids_of(vlm.branch(loaded, 2, answer.tokens[2].id)) == ids_of(answer)


def test_bad_prompts_are_explained(vlm, small):
    with pytest.raises(NbkitError, match="has 2 of those for 1"):
        vlm.generate("What is <image>?", images=RED, raw=True)
    with pytest.raises(NbkitError, match="takes no audio"):
        vlm.generate([nbkit.open_audio(np.zeros(1600), rate=16000), "What?"])
    with nbkit.load(small[0], n_ctx=64, max_image_pixels=250_000) as cramped:
        with pytest.raises(NbkitError, match=r"tokens.* 64"):
            cramped.generate("What?", images=RED)
        with pytest.raises(NbkitError, match="250,000"):
            cramped.generate("What?", images=RED.resize((600, 600)))


def test_a_text_model_says_what_to_load():
    with pytest.raises(NbkitError, match=r"takes no images.*SmolVLM"):
        saying("a", chat_template=CHAT).llm().generate("What?", images=RED)


def test_a_model_in_memory_sees_through_its_processor(small):
    with nbkit.load(small[1], tokenizer=small[2]) as vlm:
        generation = vlm.generate([RED, "Hm?"], **GREEDY)
    assert_matches(generation, small[1], seeing.inputs_for(small[2], [RED, "Hm?"], **UNTILED))


def check_family(family, backend, folder):
    model, processor = seeing.saved_model(family, folder)
    if backend == "mlx":  # mlx-vlm knows only the names that the published checkpoints have
        weights = safetensors.torch.load_file(path := folder / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights.items()}
        safetensors.torch.save_file(renamed, path, {"format": "pt"})
    one, two = RED, BLUE.resize((200, 300))
    if "audio" in family:
        one, two = (np.sin(np.arange(length) / 5, dtype=np.float32) for length in (8000, 12000))
    with nbkit.load(folder, backend=backend, n_batch=8) as vlm:
        for parts in (["one ", one, "two", two, " see the sun"], ["one ", one, "the sun"]):
            given = [nbkit.open_audio(p, rate=16000) if isinstance(p, np.ndarray) else p for p in parts]
            assert_matches(vlm.generate(given, **GREEDY), model, seeing.inputs_for(processor, parts))
        plain = vlm.generate(given, **GREEDY)
        for constraint in ({"choices": ["a bee see", "a bee fee", "sun set"]}, {"regex": "a bee see"}):
            held = vlm.generate(given, **constraint)
            stepwise = logprobs_of(vlm.branch(plain, 0, f" {held.text}"))[: len(held.tokens)]
            assert logprobs_of(held) == pytest.approx(stepwise, abs=2e-3)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llava", "transformers"), ("llava", "mlx"), ("gemma3", "transformers"), ("qwen2_audio", "transformers")],
)
def test_other_families(family, backend, tmp_path):
    check_family(family, backend, tmp_path)


def test_a_family_with_positions_in_three_axes(tmp_path):
    """Its processor needs torchvision, which only the second torch has."""
    code = "import pathlib, tests.engines.test_multimodal as t\n"
    code += "t.check_family('qwen2_vl', 'transformers', pathlib.Path.cwd())"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / ".venv/timm"), str(ROOT)])}
    child = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
