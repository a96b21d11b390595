"""The gemma_cpp backend on gemma.cpp's own module, against transformers.

GEMMA_CPP_MODULE is the folder with the module. GEMMA_CPP_MODEL and GEMMA_CPP_PALIGEMMA are folders with an
instruction-tuned Gemma 2 and a PaliGemma 2. Each holds a bfloat16 .sbs file, its tokenizer.model, and the same weights
as transformers saves them.
"""

import itertools
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from PIL import Image

import nbkit
from nbkit import NbkitError
from nbkit.conformance import Suite
from tests.support import reference as expected
from tests.support.reference import QUESTION, ids_of, logprobs_of

pytestmark = pytest.mark.gemma_cpp
TOLERANCE = 0.15  # gemma.cpp rounds activations to bfloat16


def named(variable):
    if variable not in os.environ:
        pytest.fail(f"Set {variable}. {__doc__}", pytrace=False)
    return Path(os.environ[variable])


def load(variable="GEMMA_CPP_MODEL"):
    return nbkit.load(named(variable), backend="gemma_cpp")


def tokenizer_of(variable):
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(str(named(variable) / "tokenizer.model"))


@pytest.fixture(scope="module", autouse=True)
def module():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(named("GEMMA_CPP_MODULE"))
        yield


class TestConformance(Suite):
    tolerance = TOLERANCE

    def load(self):
        return load()


class TestText:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        with load() as model:
            yield model

    @pytest.mark.parametrize("accept", [None, lambda token: token > 400 and token % 2], ids=["any", "odd"])
    def test_tokens_and_logprobs_are_those_of_transformers(self, llm, accept):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            named("GEMMA_CPP_MODEL"), dtype=torch.float32, attn_implementation="eager"
        )
        answer, pieces = llm.generate(QUESTION, max_tokens=24, accept=accept), tokenizer_of("GEMMA_CPP_MODEL")
        prompt = pieces.encode(answer.prompt, add_bos=True)
        assert (answer.profile.prompt_tokens, answer.text) == (len(prompt), pieces.decode(ids_of(answer)))
        rows = expected.rows(model, prompt + ids_of(answer))[len(prompt) - 1 : -1]
        best = rows[:, [token for token in range(rows.shape[1]) if not accept or accept(token)]].max(-1).values
        assert logprobs_of(answer) == pytest.approx(rows[range(24), ids_of(answer)].tolist(), abs=TOLERANCE)
        assert logprobs_of(answer) == pytest.approx(best.tolist(), abs=TOLERANCE)

    @pytest.mark.parametrize("end", ["<eos>", "<end_of_turn>"])
    def test_bytes_join_and_an_end_token_ends(self, llm, end):
        pieces, asked = tokenizer_of("GEMMA_CPP_MODEL"), itertools.count()
        script = pieces.piece_to_id([*(f"<0x{byte:02X}>" for byte in b"\xe7" + "🦊".encode()), end])
        answer = llm.generate(QUESTION, accept=lambda token: token == script[next(asked) // len(pieces)])
        assert (answer.text, answer.stop_reason, answer.end_token.id) == ("\ufffd🦊", "eos", script[-1])

    def test_samples_differ_and_leave_no_settings_behind(self, llm):
        before = llm.generate(QUESTION, max_tokens=8, accept=lambda token: True).text
        singly = [llm.generate(QUESTION, top_k=10**6, max_tokens=60).text for _ in range(2)]
        together = [each.text for each in llm.generate_batch([QUESTION] * 20, top_k=40, max_tokens=60)]
        assert len({*singly, *together}) == 22
        assert llm.generate(QUESTION, max_tokens=8).text == before

    def test_the_next_request_works_after_a_failure(self, llm):
        before = llm.generate(QUESTION, max_tokens=8).text
        with pytest.raises(NbkitError, match="No token is left"):
            llm.generate(QUESTION, accept=lambda token: False)
        llm.stream(QUESTION, temperature=1, max_tokens=8000).close()
        assert llm.generate(QUESTION, max_tokens=8).text == before

    def test_a_crash_keeps_the_text(self):
        others = set(psutil.Process().children())
        with load() as llm:
            (child,) = set(psutil.Process().children()) - others
            stream = llm.stream(QUESTION, max_tokens=8000)
            first = next(stream)
            child.kill()
            with pytest.raises(NbkitError, match=r"gemma\.cpp stopped.*SIGKILL"):
                list(stream)
            assert llm.last.text.startswith(first.text)
            assert llm.generate(QUESTION, max_tokens=1).text == first.text


def test_paligemma_answers_as_on_transformers():
    variable = "GEMMA_CPP_PALIGEMMA"
    model = transformers.PaliGemmaForConditionalGeneration.from_pretrained(
        named(variable), dtype=torch.float32, attn_implementation="eager"
    )
    side = model.config.vision_config.image_size
    processor = transformers.SiglipImageProcessorPil(size={"height": side, "width": side})
    prompt = [model.config.image_token_id] * (side // 14) ** 2
    prompt += tokenizer_of(variable).encode("caption en\n", add_bos=True)
    noise = np.random.default_rng(0).integers(0, 256, (300, 500, 3), np.uint8)
    dim, white = Image.fromarray(noise[:9, :4] // 3 + 140), Image.new("RGB", (50, 50), "white")
    with load(variable) as vlm:
        before = vlm.generate(QUESTION, max_tokens=4).text
        for image in Image.fromarray(noise), dim, white:
            ids = ids_of(vlm.generate("caption en", images=image, max_tokens=12))
            with torch.no_grad():
                logits = model(
                    input_ids=torch.tensor([prompt + ids]),
                    token_type_ids=torch.tensor([[0] * len(prompt) + [1] * len(ids)]),
                    **processor(image, return_tensors="pt"),
                ).logits[0, len(prompt) - 1 : -1]
            assert ids
            assert logits[range(len(ids)), ids].tolist() == pytest.approx(logits.max(-1).values.tolist(), abs=TOLERANCE)
        assert vlm.generate(QUESTION, max_tokens=4).text == before
