"""Images through real servers. They always tile, which takes SmolVLM minutes on a CPU, so the model is tiny."""

import pytest

import nbkit
from tests.support import real_servers, seeing
from tests.support.http_stand_ins import Relay
from tests.support.reference import ids_of, logprobs_of
from tests.support.seeing import COLOUR, circle

RED, BLUE = (circle(colour).resize((512, 128)) for colour in ("red", "blue"))
GREEDY = {"temperature": 0, "max_tokens": 1}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A GGUF file and its projector, alone in a folder."""
    seeing.saved_model("idefics3", source := tmp_path_factory.mktemp("seeing"))
    model, folder = nbkit.convert(source, "llama_cpp", "f32"), tmp_path_factory.mktemp("pair")
    (folder / "tiny-f32.gguf").write_bytes(model.read_bytes())
    (folder / "mmproj-tiny-f32.gguf").write_bytes(
        model.with_name(model.name.replace("-f32", "-mmproj-f32")).read_bytes()
    )
    return folder / "tiny-f32.gguf", folder / "mmproj-tiny-f32.gguf"


def test_a_gguf_file_finds_its_projector_and_refuses_anothers(files, tiny_gguf, tmp_path):
    with nbkit.load(files[0]) as vlm:
        low, high = (vlm.generate(COLOUR, images=RED, detail=each, **GREEDY) for each in ("low", "high"))
    assert (low.profile.prompt_tokens, high.profile.prompt_tokens > 300) == (81, True)
    (cut := tmp_path / "mmproj.gguf").write_bytes(files[1].read_bytes()[:2000])
    for projector in (cut, tiny_gguf, tmp_path / "absent.gguf"):
        with pytest.raises(nbkit.NbkitError, match=projector.name):
            nbkit.load(files[0], projector=projector)
    (tmp_path / "tiny.gguf").symlink_to(files[0])
    with pytest.warns(UserWarning, match="text alone"), nbkit.load(tmp_path / "tiny.gguf") as llm:
        assert not llm.capabilities.images
    with nbkit.load(files[0], task="generate") as llm:
        assert not llm.capabilities.images


def test_llama_server_answers_and_scores_by_both_routes(files, tmp_path):
    with real_servers.llama_server_for(tmp_path, "-m", files[0], "--mmproj", files[1], "-c", 2048) as url:
        with nbkit.load(url) as vlm:
            red, blue = (vlm.generate(COLOUR, images=image, **GREEDY) for image in (RED, BLUE))
            scores = vlm.score(red.text, prompt=COLOUR, images=RED)
        with Relay(url).serving() as other, nbkit.load(other, task="vlm") as unknown:
            relayed = [unknown.generate(COLOUR, images=image, **GREEDY) for image in (RED, BLUE)]
    assert (isinstance(vlm, nbkit.VLM), red.images, red.profile.prompt_tokens > 300) == (True, [RED], True)
    assert (relayed[0].text, ids_of(scores)) == (red.text, ids_of(red))
    assert logprobs_of(scores) == pytest.approx(logprobs_of(red), abs=0.01)
    assert logprobs_of(relayed[1]) != pytest.approx(logprobs_of(relayed[0]), abs=0.02)
    assert logprobs_of(blue) != pytest.approx(logprobs_of(red), abs=0.02)


def test_ollama_is_sent_the_image(files, tmp_path):
    with real_servers.ollama_for(tmp_path, *files) as url, nbkit.load(url, n_ctx=2048) as vlm:
        red, blue = (vlm.generate(COLOUR, images=image, **GREEDY) for image in (RED, BLUE))
    assert (isinstance(vlm, nbkit.VLM), red.profile.prompt_tokens > 64) == (True, True)
    assert logprobs_of(blue) != pytest.approx(logprobs_of(red), abs=0.02)


def test_servers_with_a_text_model_refuse_an_image(llama_server, ollama):
    for url in (llama_server, ollama):
        with nbkit.load(url) as llm, pytest.raises(nbkit.NbkitError, match="takes no images"):
            llm.generate(COLOUR, images=RED)
