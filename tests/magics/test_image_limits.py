"""How often a cell or the playground opens an image, and the limits that it meets, on scripted models."""

import io

import pytest
from PIL import Image

import nbkit
from nbkit.models.base import client_of
from tests.support.imaginer import imaginer
from tests.support.kernel import Kernel

SETUP = """
%load_ext nbkit
import nbkit
from PIL import Image
from nbkit.engines.runner import BackendRunner
from nbkit.media import images
from nbkit.models.base import client_of
from nbkit.plugin import Backend, Capabilities, Step

class Seer(Backend):
    capabilities = Capabilities(images=True, logprobs=True, score=True, options=frozenset({"temperature"}))
    def stream(self, request): yield Step(piece=b"red", logprob=-1.0)
    def score(self, request, text, echo): yield Step(piece=b"red", logprob=-1.0)

one, two, strict = (nbkit.VLM(BackendRunner(Seer("seer", nbkit.ModelConfig()))) for _ in range(3))
client_of(strict).max_pixels = 50
red = Image.new("RGB", (10, 10), "red")
many, opened, convert = [red] * 129, [], images._upright_rgb
images._upright_rgb = lambda image: opened.append(image) or convert(image)
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


@pytest.mark.parametrize("cell", ["--image red\nWhat?", "--image red\n ", "\n{{red}}What?"])
def test_compare_opens_an_image_once_and_applies_each_models_limit(kernel, cell):
    kernel.check("opened.clear()")
    kernel.check(f"%%compare one two {cell}")
    assert kernel.value("(len(opened), [len(each.answer.images) for each in _comparison.readings])") == (1, [1, 1])
    for models in ("strict one", "one strict"):
        assert "The limit is 50 pixels" in kernel.run(f"%%compare {models} {cell}").printed("stderr")


def test_the_limit_on_images_counts_a_chats_history_and_each_image_once(kernel):
    kernel.check("%%generate one --chat talk --image many\nWhat?")
    assert kernel.value("len(_gen.images)") == 129
    assert "The limit is 256 images" in kernel.run("%%generate one --chat talk --image many\nAnd?").printed("stderr")


def test_the_playground_holds_an_upload_to_the_limit_of_the_model_that_gets_it():
    with imaginer()[0] as strict, imaginer()[0] as lenient:
        client_of(strict).max_pixels = 50
        playground, replies = nbkit.playground(lenient), []
        playground.send = replies.append
        Image.new("RGB", (10, 10)).save(file := io.BytesIO(), "PNG")
        upload = {"type": "upload", "name": "a.png", "size": file.tell(), "start": 0}
        playground._receive(None, {**upload, "model": playground._numbers[lenient]}, [file.getbuffer()])
        settings = {**playground._settings, "model": playground._numbers[strict]}
        playground._receive(None, {"type": "send", "text": "What?", "settings": settings}, [])
        playground.close()
    assert "problem" not in replies[0]
    assert "The limit is 50 pixels" in replies[1]["problem"]
