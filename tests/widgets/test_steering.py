"""The playground with a steered model."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import nbkit
from nbkit.models.base import client_of
from nbkit.models.inside.variants import at_strengths
from nbkit.widgets import model_source
from tests.support import tiny
from tests.support.puppet import say
from tests.support.reference import SMOL, logprobs_of
from tests.widgets.test_playground import PLAY, SAME, copied_and_run, press

STEERED = f"""import nbkit
base = nbkit.load({SMOL!r})
joy = base.direction(["What a lovely day!"], ["What a dreadful day!"], layer=15)
sea = lambda: base.direction(["The waves and the sea"], ["The roads and the town"], layer=10)
made = lambda a, b: base.with_steering(joy, strength=a).without_heads([(3, 0)]).with_steering(sea(), strength=b)
llm = made(0.7, -0.25)"""
# Whether the answer is that of a variant made with these strengths, and whether it is that of the user's own.
AGREES = """logprobs = lambda gen: [token.logprob for token in gen.tokens]
asked = lambda model: logprobs(model.generate("How was it?", temperature=0, max_tokens=5))
print([logprobs(play.generations[-1]) == asked(model) for model in (made(-0.14, 0), llm, made(0.7, -0.25))])"""


def test_each_steering_has_a_slider_and_a_copied_cell_has_its_strength(lab):
    with lab.notebook("steered.ipynb", [STEERED, PLAY, SAME, AGREES], height=3000) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        joy, sea = (playground.get_by_label(f"strength at layer {layer}") for layer in (15, 10))
        picker, copied = playground.get_by_label("model"), playground.locator(".nbkit-copied")
        expect(picker.locator(":checked")).to_contain_text(re.compile("llm: .*layer 15 × 0.7.*head 3.0.*× -0.25"))
        assert [joy.get_attribute("min"), joy.input_value(), sea.input_value()] == ["-2.1", "0.7", "-0.25"]
        playground.get_by_label("temperature").press("Home")
        playground.get_by_label("max tokens").fill("5")
        say(playground, "How was it?")
        press(playground, "Copy as a cell")
        expect(copied).to_contain_text(re.compile(r"^llm\.generate"))
        press(playground, "Clear")

        sea.click()  # its middle
        for _ in range(12):
            joy.press("ArrowLeft")
        picker.select_option(index=0)
        expect(joy).to_have_count(0)
        picker.select_option(index=1)
        say(playground, "How was it?")
        expect(playground.locator(".nbkit-history")).to_contain_text(re.compile("Model: steered at layer 15 × -0.14"))
        joy.press("End")  # too late for that answer
        assert copied_and_run(notebook, playground, 2) == "same 5"
        chain = "base.with_steering(joy, strength=-0.14).without_heads([(3, 0)])"
        expect(copied).to_contain_text(f"{chain}.with_steering(direction_1, strength=0.0).generate(")
        expect(picker.locator("option")).to_have_count(2)
        assert notebook.printed(3) == "[True, False, False]"
        assert "steered at layer 15 × -0.14" in str(notebook.save().cells[1].outputs)


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_variant_whose_parent_has_no_variable_is_never_named_as_its_parent(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(model_source, "get_ipython", lambda: shell)
    shell, folder = SimpleNamespace(user_ns={}), tiny.saved_model("llama", tmp_path)
    tokenizer = tiny.sentencepiece_tokenizer(folder)
    llm = nbkit.load(tiny.random_model("llama", tokenizer), tokenizer=tokenizer) if in_memory else nbkit.load(folder)
    direction = nbkit.Direction(vector=[1, -1] * 32, layer=0)
    with llm:
        variant = llm.with_steering(direction, strength=2)
        for strength in (2, -1):
            source = model_source.model_source(variant, at_strengths(client_of(variant), [strength]).context)
            named = eval(source.splitlines()[-1], {"nbkit": nbkit, **shell.user_ns})
            models = named, llm.with_steering(direction, strength=strength), llm
            found, expected, plain = (logprobs_of(model.score("one two three")) for model in models)
            assert found == expected != plain
