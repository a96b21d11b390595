"""`%%inspect`, `--lens`, `--steer`, `--layers` and variants, in a real kernel with a real model."""

import json

import pytest
import torch

from tests.support.kernel import Kernel
from tests.support.reference import QUESTION, SMOL

FRANCE = "The capital of France is"
SETUP = f"""
%load_ext nbkit
%model {SMOL} --as llm
import nbkit, numpy as np, pandas as pd
from tests.support.scripted import CHAT, saying
echo = saying("ok", chat_template=CHAT).llm()
joy = llm.direction(["What a lovely day!"], ["What a dreadful day!"], layer=15)
moods, country, frame = {{"joy": joy}}, "France", pd.DataFrame({{"word": ["sun"]}})
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


def refusal(kernel, code):
    cell = kernel.run(code)
    assert (cell.ok, cell.of_type("error"), cell.html) == (False, [], "")
    (line,) = cell.printed("stderr").splitlines()
    return line


def test_the_lens_is_the_default_and_final_newlines_are_no_tokens(kernel, reference, tokenizer):
    cell = kernel.check("%%inspect -o seen\nThe capital of {{country}} is\n\n")
    assert kernel.value("(seen is _lens, ''.join(seen.tokens), seen.logprobs.shape)") == (True, FRANCE, (30, 5))
    expected = reference(torch.tensor([tokenizer.encode(FRANCE)])).logits[0, -1].log_softmax(-1).max().item()
    assert kernel.value("seen.logprobs[-1, -1].item()") == pytest.approx(expected, abs=1e-3)
    assert (len(cell.outputs), "Paris" in cell.html, "<script" in cell.html) == (1, True, False)
    assert not cell.of_type("comm_open", "stream")


@pytest.mark.parametrize(
    ("typed", "token"),
    [
        ("Paris", " Paris"),
        ('" Paris"', " Paris"),
        ("␣Paris", " Paris"),
        ('"Paris"', "Paris"),
        ("{{country}}", "France"),
        ("{{frame.size}}", "<|im_start|>"),
        ("7", "7"),
        (",", ","),
        (r"\n", "\n"),
    ],
)
def test_a_tracked_token(kernel, typed, token):
    cell = kernel.check(f"%%inspect --track {typed} --layers 29\n{FRANCE}")
    assert kernel.value("_lens.track") == token
    assert ('Without the space, it is --track "Paris"' in cell.text) == (typed == "Paris")


def test_layers_attention_and_one_head(kernel):
    cell = kernel.check(f"%%inspect llm --lens --attention --layers 0,5,10-12 --head 7.2 -o seen\n{FRANCE}")
    assert kernel.value("(seen.layers, _attention.layers)") == ((0, 5, 10, 11, 12), (0, 5, 10, 11, 12, 7))
    views = "[seen, _attention.show(layers=seen.layers), _attention.head(7, 2)]"
    expected = kernel.value(f"[each._repr_mimebundle_()['text/html'] for each in {views}]")
    assert [output["text/html"] for output in cell.outputs] == expected
    assert len(kernel.check(f"%%inspect --head 5.1 -o head\n{FRANCE}").outputs) == 1
    assert kernel.value("(head is _attention, head.weights.shape, _lens is seen)") == (True, (1, 9, 5, 5), True)


def test_a_variable_alone_may_be_an_answer_or_a_chat(kernel):
    kernel.check("asked = [{'role': 'user', 'content': 'Hi'}]\nanswer = llm.generate(asked, max_tokens=2)")
    kernel.check("%%inspect --layers 3\n{{asked}}")
    assert kernel.value("_lens.ids == answer.prompt_ids")
    kernel.check("%%inspect --layers 3\n{{answer}}")
    assert kernel.value("_lens.ids[_lens.answer_start:] == [token.id for token in answer.tokens]")


def test_each_view_of_a_long_text_stays_within_its_size(kernel):
    cell = kernel.check("%%inspect --attention --track one --head 3.3 --layers 0-7\n" + "one <two> " * 50)
    assert [len(json.dumps(output)) <= 500_000 for output in cell.outputs] == [True] * 3


def test_layers_cure_a_refusal_for_size(kernel):
    kernel.check("from unittest import mock\nlow = mock.patch('nbkit.core.machine.available_memory', lambda: 20_000)")
    kernel.check("low.start()")
    try:
        assert "--layers" in refusal(kernel, f"%%inspect --attention\n{FRANCE}")
        kernel.check(f"%%inspect --attention --layers 3-4\n{FRANCE}")
    finally:
        kernel.check("low.stop()")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%%inspect echo", "scripted backend cannot look inside"),
        ("%%inspect --layers 25-999999999", "from 0 to 29, not 30"),
        ("%%inspect --layers 12-10", "as in 0,5,10-12"),
        ("%%inspect --layers -1", "as in 0,5,10-12"),
        ("%%inspect --head 5", "such as 5.1"),
        ("%%inspect --head 5.1 --layers 3", "--head names its own layer"),
        ("%%inspect --head 5.9", "from 0 to 8, not 9"),
        ("%%inspect --track Zxqvwk", "--track must be one token"),
        ("%%generate echo --lens", "scripted backend cannot look inside"),
        ("%%generate --lens --layers 30", "from 0 to 29"),
        ("%%generate --track a", "Add --lens"),
        ("%%generate --lens --over frame", "do not go together"),
        ("%%generate --strength 2", "Add --steer"),
        ("%%generate --steer joy --strength nan", "--strength must be a number"),
        ("%%generate --steer joyy", "Did you mean joy"),
        ("%%generate --steer country", "country is of the kind str"),
        ("%%generate --steer -joy", "nothing is evaluated"),
        ("%%generate --steer joy --steer joy", "takes one direction"),
        ("%%generate echo --steer joy", "scripted backend cannot look inside"),
        ("%%compare llm echo --layers", "The layers of echo cannot be compared"),
        ("%%compare llm echo --layers 3-5", "--layers takes no value"),
    ],
)
def test_bad_input_is_refused_before_any_work(kernel, line, message):
    kernel.check("_gen = _lens = _attention = _comparison = 'earlier'")
    assert message in refusal(kernel, f"{line}\nhi")
    assert kernel.value("{_gen, _lens, _attention, _comparison, echo.last}") == {"earlier", None}


def test_the_lens_of_an_answer(kernel):
    answer, lens = kernel.check(f"%%generate --lens -n 6 --seed 1 -o said\n{QUESTION}").outputs
    assert kernel.value("said.text") in answer["text/plain"]
    assert kernel.value("_lens._repr_mimebundle_()") == lens
    assert kernel.value("_lens.ids == [said.prompt_ids[-1], *(token.id for token in said.tokens)]")
    expected = kernel.value("[token.logprob for token in said.tokens]")
    assert kernel.value("_lens.logprobs[-1, :-1].tolist()") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("seen", "reason"), [("generating…", "user"), ("through the lens", "length")])
def test_an_interrupt_keeps_the_answer_and_no_earlier_lens(kernel, seen, reason):
    kernel.check("_lens = 'earlier'")
    cell, _ = kernel.interrupt_when(f"%%generate --lens -n 24 --min-tokens 24\n{QUESTION}", lambda c: seen in c.text)
    assert (cell.reply["ename"], "through the lens" in cell.text) == ("KeyboardInterrupt", False)
    assert kernel.value("(_gen.stop_reason.value, '_lens' in globals())") == (reason, False)
    assert kernel.value("_gen.text") in cell.text


def test_steering_equals_a_hook_and_reuses_its_prefix(kernel, reference):
    code = "%%generate --steer moods['joy'] --strength -1.5 -n 4 -t 0 --lens --layers 29\n" + "How was your day? " * 12
    assert "steered at layer 15 × -1.5" in kernel.check(code).text
    prompt, ids, logprobs = kernel.value("(_gen.prompt_ids, *zip(*[(t.id, t.logprob) for t in _gen.tokens]))")
    vector = torch.tensor(kernel.value("joy.vector.tolist()"))
    with reference.model.layers[15].register_forward_hook(lambda _, __, out: out - 1.5 * vector), torch.no_grad():
        rows = reference(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert logprobs == pytest.approx(rows[range(len(ids)), ids].tolist(), abs=1e-3)
    assert kernel.value("_lens.logprobs[0, :-1].tolist()") == pytest.approx(logprobs, abs=1e-3)
    assert kernel.value("_gen.profile.cached_tokens") == 0
    kernel.check(code)
    assert kernel.value("(_gen.profile.cached_tokens, tuple(t.logprob for t in _gen.tokens))") == (64, logprobs)
    kernel.check(code.replace("-1.5", "1"))
    assert kernel.value("_gen.profile.cached_tokens") == 0
    assert "variant" not in kernel.check("import gc; gc.collect()\n%model").text


def test_steering_goes_with_the_other_flags_and_magics(kernel):
    kernel.check("happy = llm.with_steering(joy, 3)")
    results = {
        "%%generate {} -t 0 -n 2 --chat talk": "(_gen.tokens[0].logprob, len(talk))",
        "%%generate {} --over frame --choices good bad": "_gen.p_good.item()",
        "%%generate {} -t 0 -n 2 --explore": "_explorer.generation.tokens[0].logprob",
        "%%score {}": "_scores.logprob",
        "%%inspect {} --layers 20": "_lens.logprobs.sum().item()",
    }
    for line, result in results.items():
        found = []
        for how in ("--steer joy --strength 3", "happy", "llm"):
            kernel.check(line.format(how) + "\nThe day is")
            found.append(kernel.value(result))
            kernel.check("'_explorer' in globals() and _explorer.close()")
        assert found[0] == found[1] != found[2], line
    kernel.check("%unload happy")


def test_compare_layers(kernel):
    kernel.check("cut = llm.without_heads([(9, 6)])")
    cell = kernel.check("%%compare llm cut --layers -n 3\nHi")
    assert ("cut begins to differ at layer 9" in cell.text, "image/svg+xml" in cell.html) == (True, True)
    assert kernel.value("_comparison.layers.query('relative_error > 0').layer.tolist()") == list(range(9, 30))
    kernel.check("%unload cut")


def test_a_variant_is_listed_as_one_and_a_source_never_means_it(kernel, tiny_folder):
    kernel.check(f"%model '{tiny_folder}' --as tiny\ncut, other = (tiny.without_heads([(1, head)]) for head in (0, 1))")
    assert "without head 1.0" in kernel.check("%model cut").text
    (row,) = (line for line in kernel.check("%model").text.splitlines() if "cut, (current)" in line)
    assert ("variant of tiny (shares its weights)" in row, "without head 1.0" in row) == (True, True)
    assert "That is a variant (without head 1.0)" in refusal(kernel, "%model --n-ctx 64")
    for name, changes in (("", ("without head 1.0",)), (f"'{tiny_folder}'", ())):
        kernel.check(f"%%generate {name} -n 1\none")
        assert kernel.value("_gen.model.changes") == changes
    assert "without head 1.0" in kernel.check("%bench cut -p 8 -n 2 -r 1").text
    assert "without head 1.0" in kernel.check("%unload cut").text
    assert kernel.value("(cut.closed, tiny.closed, other.closed)") == (True, False, False)
    kernel.check("%model tiny\ndel tiny\n%model --n-ctx 64")
    kernel.check("%%generate other -n 1\none")
    assert f"; {tiny_folder.name}, without head 1.1" in kernel.check(f"%unload '{tiny_folder}'").text
    assert kernel.value("other.closed")
    kernel.check("%model llm")


def test_help_and_completion(kernel):
    assert "--head LAYER.HEAD" in kernel.check("%%inspect?").reply["payload"][0]["data"]["text/plain"]
    assert kernel.complete("%%inspect llm --att") == ["--attention"]
    assert kernel.complete("%%generate --steer ") == ["joy"]
