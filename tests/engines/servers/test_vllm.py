"""A real vLLM against transformers: evaluation, perplexity, the harness, tools and images."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import nbkit
from nbkit import NbkitError
from tests.analysis.test_evaluate import LISTED, PLAIN, PROBS, letter_probs
from tests.engines.servers.test_tools import CITY, TOOLS, assert_calls_and_reads_the_result, calls_of
from tests.support import real_servers, seeing
from tests.support import reference as expected
from tests.support.reference import SMOL, ids_of, logprobs_of
from tests.support.seeing import COLOUR, circle
from tests.support.templates import templates

pytestmark = pytest.mark.vllm
TOLERANCE = 1e-3
RED, BLUE = (circle(colour).resize((512, 128)) for colour in ("red", "blue"))


def started(source, **engine_args):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in real_servers.VLLM_ENV.items():
            patch.setenv(name, value)
        arguments = {"enforce_eager": True, **engine_args}
        return nbkit.load(source, backend="vllm", dtype="float32", n_ctx=1024, engine_args=arguments)


class TestText:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        """With Qwen's template, which takes tools."""
        (template := tmp_path_factory.mktemp("vllm") / "template").write_text(templates()["Qwen-Qwen2.5-7B-Instruct"])
        with started(SMOL, chat_template=str(template)) as llm:
            yield llm

    def test_letters(self, llm, reference, tokenizer):
        rows = nbkit.evaluate(llm, PLAIN, "{{question}}").to_frame()
        wanted = [letter_probs(reference, tokenizer, prompt) for prompt in LISTED]
        assert rows[PROBS].to_numpy() == pytest.approx(np.array(wanted), abs=TOLERANCE)
        rows = nbkit.evaluate(llm, PLAIN[:1], "{{question}}", answers_as="from_0", raw=False).to_frame()
        wanted = letter_probs(reference, tokenizer, llm.generate(LISTED[0], max_tokens=1).prompt, "")
        assert list(rows[PROBS].iloc[0]) == pytest.approx(wanted, abs=TOLERANCE)

    def test_perplexity(self, llm, reference, tokenizer):
        text = "The kettle boiled, and a fox 🦊 (狐) made a pot of tea. " * 3
        result, ids = nbkit.perplexity(llm, text, window=32, stride=16), tokenizer.encode(text)
        wanted = expected.logprobs(reference, ids[:32])
        for start in range(16, len(ids) - 16, 16):
            wanted += expected.logprobs(reference, ids[start : start + 32])[15:]
        assert list(result.to_frame().logprob[1:]) == pytest.approx(wanted, abs=TOLERANCE)
        assert result.bits_per_byte == pytest.approx(-sum(wanted) / np.log(2) / len(text[3:].encode()), rel=1e-4)

    def test_the_harness(self, llm, reference, tokenizer, tmp_path):
        from lm_eval.models.huggingface import HFLM

        from tests.analysis.test_lm_eval import PAIRS, assert_same_pairs, assert_same_run
        from tests.support import lm_tasks

        theirs = HFLM(reference, tokenizer=copy.deepcopy(tokenizer), max_length=96, batch_size=8, logits_cache=False)
        models = nbkit.as_lm_eval(llm, max_length=96, prefix_token_id=tokenizer.bos_token_id), theirs
        scores = assert_same_pairs(*models, [*PAIRS, ("One, two, three,", " four, five")])
        assert {greedy for _, greedy in scores} == {False, True}
        tasks = lm_tasks.written(tmp_path, 2)
        assert_same_run(*(lm_tasks.evaluated(each, tasks, lm_tasks.TASKS) for each in models))

    def test_a_call_and_its_result(self, llm, reference, tokenizer):
        assert_calls_and_reads_the_result(llm, reference, tokenizer)

    @pytest.mark.parametrize("choice", ["required", "weather", "now"])
    def test_a_demanded_call(self, llm, choice):
        gen = llm.generate("Hello!", tools=TOOLS, tool_choice=choice, temperature=0, max_tokens=80)
        ((name, arguments, problem),) = calls_of(gen)
        assert (choice in ("required", name), problem, gen.incomplete) == (True, None, False)
        assert list(arguments) == (CITY["required"] if name == "weather" else [])

    def test_a_field_s_options(self, llm, reference, tokenizer):
        schema = {"type": "object", "properties": {"sky": {"enum": ["blue", "green"]}}, "required": ["sky"]}
        gen = llm.generate("What colour is the sky?", schema=schema, temperature=0, max_tokens=30)
        before = gen.prompt + gen.text[: gen.text.index(gen.value["sky"])]
        row = expected.rows(reference, tokenizer.encode(before))[-1]
        share = row[[tokenizer.encode(each)[0] for each in ("blue", "green")]].softmax(-1).max().item()
        assert gen.fields.probability["sky"] == pytest.approx(share, abs=0.02)

    def test_an_image_is_refused(self, llm):
        with pytest.raises(NbkitError, match=r"multimodal|takes no images"):
            llm.generate(COLOUR, images=RED)


class TestImages:
    """vLLM always tiles, which takes SmolVLM long on a CPU, so the model is a tiny one with its processor."""

    @pytest.fixture(scope="class")
    @classmethod
    def vlm(cls, tmp_path_factory):
        cls.model, cls.processor = seeing.saved_model("idefics3", folder := tmp_path_factory.mktemp("seeing"))
        with started(folder, limit_mm_per_prompt={"image": 1}, skip_mm_profiling=True) as vlm:
            yield vlm

    def rows(self, image, question, answer=()):
        """The logprobs after the prompt, and after each id of the answer."""
        inputs = seeing.inputs_for(self.processor, [image, question])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer]).long()], 1)
        del inputs["attention_mask"]
        with torch.no_grad():
            return self.model(**inputs).logits[0, -1 - len(answer) :].double().log_softmax(-1)

    def test_answers_and_scores(self, vlm):
        gen = vlm.generate(COLOUR, images=RED, temperature=0, max_tokens=3)
        ids, logprobs = seeing.greedy(self.model, seeing.inputs_for(self.processor, [RED, COLOUR]), 3)
        assert (ids_of(gen), logprobs_of(gen)) == (ids, pytest.approx(logprobs, abs=TOLERANCE))
        scores = vlm.score(text := " It is red.", prompt=COLOUR, images=BLUE)
        ids = self.processor.tokenizer.encode(text, add_special_tokens=False)
        assert ids_of(scores) == ids
        wanted = self.rows(BLUE, COLOUR, ids)[range(len(ids)), ids]
        assert logprobs_of(scores) == pytest.approx(wanted.tolist(), abs=TOLERANCE)
        assert ids_of(vlm.score(text.strip(), prompt=COLOUR, images=BLUE)) == ids

    def test_letters(self, vlm):
        frame = pd.DataFrame({"image": [RED, BLUE], "choices": [["red", "blue"]] * 2, "answer": ["A", "B"]})
        rows = nbkit.evaluate(vlm, frame, "{{image}}" + COLOUR).to_frame()
        letters = self.processor.tokenizer.encode(" A B", add_special_tokens=False)
        question = f"{COLOUR}\nA. red\nB. blue\nAnswer:"
        wanted = [self.rows(image, question)[0, letters].softmax(-1)[0].item() for image in (RED, BLUE)]
        assert list(rows.p_A) == pytest.approx(wanted, abs=TOLERANCE)
