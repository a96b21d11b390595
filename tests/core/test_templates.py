"""Every chat template in llama.cpp's source archive, on a tiny model, against transformers."""

import re

import pytest
import torch
import transformers

import nbkit
from nbkit import NbkitError
from tests.support import reference as expected
from tests.support.templates import REASONING, byte_tokenizer, templates

ASKED = [{"role": "user", "content": "Capital of Norway?"}]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "find", "arguments": {"land": "Norway"}}}
CHATS = {
    "one turn": ASKED,
    "two turns": [*ASKED, {"role": "assistant", "content": "Oslo"}, {"role": "user", "content": "And Peru?"}],
    "a call": [
        *ASKED,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "name": "find", "content": "Oslo"},
    ],
    "a begun answer": [*ASKED, {"role": "assistant", "content": "It is"}],
}


@pytest.fixture(scope="module")
def model():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=300, max_position_embeddings=8192, initializer_range=0.3, bos_token_id=256, eos_token_id=257, **shape
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def loaded(model, name, special=()):
    tokenizer = byte_tokenizer(templates()[name], special)
    return nbkit.load(model, tokenizer=tokenizer, n_batch=2048), tokenizer


def forcing(llm, text):
    """An `accept` that makes the model write this text, and then end."""
    ids = [*llm.tokenize(text), 257]

    def accept(token):
        return token == ids[0] and ids.pop(0) is not None

    return {"accept": accept, "temperature": 0, "max_tokens": 400}


@pytest.mark.parametrize("chat", CHATS)
def test_prompts_are_those_of_transformers(model, chat):
    messages, compared = CHATS[chat], 0
    going_on = messages[-1]["role"] == "assistant"
    for name in templates():
        llm, tokenizer = loaded(model, name)
        with llm:
            try:
                text = tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=not going_on, continue_final_message=going_on
                )
            except Exception:  # it is for speech or translation, or takes no such turn
                continue
            if going_on and "Nemotron-Nano-v2" in name:  # there, transformers writes the answer into an open thought
                text = text.replace("<think>\nIt is", "<think>\n\n</think>\n\nIt is")
            if messages[0]["content"] in text:
                assert llm.generate(messages, max_tokens=1).prompt == text, name
                compared += 1
    assert compared >= 58


def test_no_other_template_is_taken_to_think(model):
    for name in templates().keys() - REASONING.keys():
        llm, _ = loaded(model, name)
        with llm:
            try:
                plain = llm.generate(ASKED, **forcing(llm, "Oslo"))
            except NbkitError as error:
                assert "chat template" in str(error), name  # noqa: PT017
                continue
            assert (plain.thinking, plain.answer) == (None, "Oslo"), name
            assert llm.generate(ASKED, choices=["Oslo", "Lima"]).prompt == plain.prompt, name


@pytest.mark.parametrize("as_tokens", [False, True], ids=["spelt", "tokens"])
@pytest.mark.parametrize("name", REASONING)
def test_a_reasoning_template(model, name, as_tokens):
    opening, closing, ending = REASONING[name]
    tags = re.findall(r"<[^<>]+>|\[[^]]+]", opening + closing + ending)
    llm, tokenizer = loaded(model, name, tags if as_tokens else ())
    with llm:
        opened = llm.generate(ASKED, think=True, max_tokens=1).prompt.rstrip().endswith(opening.strip())
        reply = f"{'' if opened else opening}Hm.\nSo.{closing}Oslo{ending}"
        gen = llm.generate(ASKED, think=True, **forcing(llm, reply))
        assert (gen.text, gen.thinking, gen.answer, gen.incomplete) == (reply, "Hm.\nSo.", "Oslo", False)
        stopped = llm.generate(ASKED, think=True, stop=["\n", "lo"], **forcing(llm, reply))
        assert (stopped.thinking, stopped.answer) == ("Hm.\nSo.", "Os")

        again = [*ASKED, {"role": "assistant", "content": gen.answer}, {"role": "user", "content": "And Peru?"}]
        assert "And Peru?" in llm.generate(again, max_tokens=1).prompt or name == "Qwen3-ASR"  # it drops the user

        chosen = llm.generate(ASKED, choices=["Oslo", "Lima"], temperature=0)
        assert (chosen.thinking, chosen.answer) == (None, chosen.text)
        assert thought_is_over(chosen.prompt, opening, closing, tokenizer)
        ids = tokenizer.encode(chosen.prompt)
        ends = (
            [257, *tokenizer.encode(re.match(r"<[^<>]+>|\[[^]]+]", ending.strip())[0])]
            if as_tokens and ending
            else [257]
        )
        ends += tokenizer.encode("<|end|>") if as_tokens and "Solar" in name else []
        space = " " if name == "Reka-Edge" else ""  # it writes `assistant: Oslo`
        totals = [choice_logprob(model, ids, tokenizer.encode(space + choice), ends) for choice in ("Oslo", "Lima")]
        assert list(chosen.choice_probs.values()) == pytest.approx(torch.tensor(totals).softmax(0).tolist(), abs=1e-4)
        assert llm.score("Oslo", prompt=ASKED).prompt == chosen.prompt


def thought_is_over(prompt, opening, closing, tokenizer):
    """It ends with the closing's last tag; or else the template, told not to think, writes just this."""
    if prompt.rstrip().endswith(re.findall(r"<[^<>]+>|\[[^]]+]", closing)[-1]):
        return not (opening and prompt.rstrip().endswith(opening.strip()))
    on, off = (
        tokenizer.apply_chat_template(
            ASKED, tokenize=False, add_generation_prompt=True, enable_thinking=on, thinking=on
        )
        for on in (True, False)
    )
    return prompt == off != on


def choice_logprob(model, prompt, choice, ends):
    rows = expected.rows(model, prompt + choice)[len(prompt) - 1 :]
    return sum(row[token] for row, token in zip(rows, choice, strict=False)) + rows[-1][ends].logsumexp(0)


@pytest.mark.parametrize(
    ("name", "options", "variables"),
    [
        ("openai-gpt-oss-120b", {"think": "low"}, {"reasoning_effort": "low"}),
        ("openai-gpt-oss-120b", {"template_args": {"model_identity": "A map."}}, {"model_identity": "A map."}),
        ("Kimi-K3", {"think": "low"}, {"thinking_effort": "low"}),
        ("muse-glimmer", {"think": "low"}, {"reasoning_strength": "low"}),
        ("deepseek-ai-DeepSeek-V4", {"think": "max"}, {"thinking": True, "reasoning_effort": "max"}),
        ("MiniMax-M3", {"think": False}, {"thinking_mode": "disabled"}),
        ("ByteDance-Seed-OSS", {"think": False}, {"thinking_budget": 0}),
        ("ByteDance-Seed-OSS", {"think": True, "template_args": {"thinking_budget": 512}}, {"thinking_budget": 512}),
        ("tencent-Hy3", {"think": True}, {"reasoning_effort": "high"}),
        ("Cohere2MoE", {"think": False}, {"reasoning_effort": "none"}),
    ],
)
def test_think_and_template_args_reach_the_template(model, name, options, variables):
    llm, tokenizer = loaded(model, name)
    with llm:
        text = tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True, **variables)
        assert llm.generate(ASKED, max_tokens=1, **options).prompt == text != llm.generate(ASKED, max_tokens=1).prompt


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Qwen-Qwen3-0.6B", {"think": "low"}, "takes no effort"),
        ("openai-gpt-oss-120b", {"think": "off"}, "True, False or an effort"),
        ("openai-gpt-oss-120b", {"template_args": {"reasoning_efort": "low"}}, "Did you mean reasoning_effort"),
        ("openai-gpt-oss-120b", {"think": "low", "template_args": {"reasoning_effort": "high"}}, "only one of them"),
        ("openai-gpt-oss-120b", {"template_args": {"messages": []}}, "nbkit sets"),
        ("openai-gpt-oss-120b", {"template_args": {"reasoning_effort": print}}, "plain values"),
        ("openai-gpt-oss-120b", {"template_args": {"reasoning_effort": "low"}, "raw": True}, "raw is set"),
        ("IFM-K2-Horizon", {"think": "max"}, "Unsupported reasoning_effort"),
    ],
)
def test_what_a_template_cannot_take_is_refused(model, name, options, message):
    llm, _ = loaded(model, name)
    with llm, pytest.raises(NbkitError, match=message):
        llm.generate("Hello", **options)


@pytest.mark.parametrize(
    ("name", "think", "reply", "thought"),
    [
        ("IFM-K2-Horizon", "low", "Hm.</ifm|think_faster>Oslo", "Hm."),
        ("openai-gpt-oss-120b", None, "<|channel|>final<|message|>Oslo", None),
        ("openai-gpt-oss-120b", False, "Oslo", None),
        (
            "openai-gpt-oss-120b",
            None,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>text<|message|>Oslo",
            "Hm.",
        ),
        ("MiniMax-M3", None, "</mm:think>Oslo", None),
        ("MiniMax-M1", None, "<think>\nHm.\n</think>\nOslo", "Hm."),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", None, "<|START_RESPONSE|>Oslo<|END_RESPONSE|>", None),
        ("Qwen-Qwen3-0.6B", None, "Oslo", None),
        ("Qwen-QwQ-32B", None, "\n\nOslo", None),
        ("GLM-4.6", False, "\nOslo", None),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", False, "Oslo", None),
    ],
)
def test_other_ways_that_these_models_reply(model, name, think, reply, thought):
    llm, _ = loaded(model, name)
    with llm:
        gen = llm.generate(ASKED, think=think, stop="\n", **forcing(llm, reply))
        assert (gen.thinking, gen.answer) == (thought, "Oslo")


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("Qwen-QwQ-32B", "</think>\n\n"),
        ("GLM-4.6", "</think>\n"),
        ("poolside-Laguna-XS.2", "</think>\n"),
        ("LFM3", "</think>"),
    ],
)
def test_an_answer_is_scored_after_the_blanks_that_follow_a_closed_thought(model, name, end):
    llm, _ = loaded(model, name)
    with llm:
        assert llm.score("Oslo", prompt=ASKED).prompt.endswith(end)


def test_channels_are_found_in_a_template_that_is_given_no_thought(model):
    template = templates()["openai-gpt-oss-120b"].replace("thinking", "unread")
    with nbkit.load(model, tokenizer=byte_tokenizer(template)) as llm:
        assert llm.generate(ASKED, choices=["a", "b"]).prompt.endswith("assistant<|channel|>final<|message|>")
