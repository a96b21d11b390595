"""The HTML and figures, without a browser."""

import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from plotly.graph_objects import Figure
from scipy.stats import entropy

import nbkit
from nbkit import NbkitError, ProfilingData, Token
from nbkit.core.progress import Progress
from nbkit.views.formats import FORMATS, code_in, indented_json
from nbkit.views.generation import generation_view
from nbkit.views.markup import PLOTLY
from nbkit.views.scales import SCALES, percent
from nbkit.views.streaming import StreamingView, progress_view
from tests.support.hostile import HOSTILE
from tests.support.scripted import saying, with_logits

EXPORTED = {"div", "pre", "span", "i", "b", "table", "tr", "td", "blockquote"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.titles, self.text = set(), set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        self.titles += [value for name, value in attributes if name == "title" and value]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_text_from_a_model_stays_text(text):
    generation = saying(text, name=text + ".gguf").llm().generate("x")
    views = [generation_view(generation, form=form, hints=[text]) for form in FORMATS]
    views.append(StreamingView(generation.model, SCALES["rank"]).of(generation.tokens))
    views.append(progress_view(Progress(text, 1, 2)))
    for view in views:
        page = Page(view.html)
        assert page.tags <= EXPORTED | {"style", "details", "summary", "p", "a"}
        assert page.attributes <= {"class", "style", "title", "href"}
        assert text.replace("\x1b", "␛").replace("\u202e", "⟨U+202E⟩") in page.text
        assert not {"\x1b", "\u202e"} & set(view.html + view.text)


def test_hovering_shows_the_alternatives():
    llm = with_logits([-math.inf] * 32 + [math.log(0.25), math.log(0.75)]).llm()
    generation = llm.generate("x", accept=(32).__eq__, max_tokens=1, top_logprobs=2)
    assert Page(generation.heatmap().html).titles == ["25%, rank 2, entropy 0.56\n75%\t!\n25%\t␣ ✓"]


@pytest.mark.parametrize("by", SCALES)
def test_a_less_sure_token_is_tinted_more(by):
    tokens = [
        Token(0, "a", 0, math.log(p), entropy, rank) for p, entropy, rank in [(1, 0, 1), (0.3, 1, 2), (0.01, 4, 50)]
    ]
    none, light, dark = map(SCALES[by].style, tokens)
    assert none == ""
    assert light[:-2] == dark[:-2] == "background:#f57314"
    assert 0 < int(light[-2:], 16) < int(dark[-2:], 16)
    assert f">{by}<" in saying("a").llm().generate("x").heatmap(by=by).html


def test_an_unknown_scale_is_refused():
    with pytest.raises(NbkitError, match="by must be"):
        saying("a").llm().generate("x").heatmap(by="colour")


def test_percentages_never_round_to_certain_or_impossible():
    shares = [0.99999, 0.996, 0.5, 0.012, 1e-9]
    assert [percent(math.log(share)) for share in shares] == [">99.9%", "99.6%", "50%", "1.2%", "<0.01%"]


def test_formats():
    answer = 'Here:\n```json\n{"a":[1.10,{}],"b":"x, {y}"}\n```\n**done**'
    generation = saying(answer).llm().generate("x")
    assert "<strong>done</strong>" in generation_view(generation, form="markdown").html
    assert indented_json(code_in(answer)) == '{\n  "a": [\n    1.10,\n    {}\n  ],\n  "b": "x, {y}"\n}'
    assert "not valid JSON" not in generation_view(generation, form="json").text
    assert "not valid JSON" in generation_view(saying("{oops").llm().generate("x"), form="json").text


def test_a_profile_is_one_bundle_with_the_same_numbers_in_each_form():
    profile = ProfilingData(
        load_time_s=2.0, prompt_time_s=0.5, ttft_s=0.5, decode_time_s=0.3, prompt_tokens=50,
        generated_tokens=3, token_times_s=(0.5, 0.6, 0.8),
    )  # fmt: skip
    figure = profile.plot()
    assert isinstance(figure, Figure)
    assert (figure.data[0].base, figure.data[0].x, figure.data[1].y) == ((0, 2, 2.5), (2, 0.5, 0.3), (100, 200))
    bundle = figure.update_layout(height=123)._repr_mimebundle_()
    assert bundle.keys() == {PLOTLY, "text/html", "text/plain"}
    assert bundle[PLOTLY]["layout"]["height"] == 123
    for form in bundle.values():
        assert "100 tokens/s" in json.dumps(form)
    assert "script" not in Page(bundle["text/html"]).tags
    assert ProfilingData().plot()._repr_mimebundle_()["text/plain"] == "Nothing was timed."


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"choices": ["a", "b"]}, {}])
def test_only_a_drawn_answer_shows_its_seed(options):
    view = saying("a").llm().generate("x", seed=7, **options).heatmap()
    assert ("seed 7" in view.text, "seed 7" in view.html) == (not options, not options)


def coin(heads):
    """It says a space or else an exclamation mark."""
    return with_logits([-math.inf] * 32 + [math.log(heads), math.log(1 - heads)]).llm()


def test_a_comparison_marks_its_reference_and_says_what_differs_most():
    comparison = nbkit.compare({"full": coin(0.5), "q8": coin(0.6), "q4": coin(0.9)}, text="! !")
    bundle, kl = comparison._repr_mimebundle_(), entropy([0.5, 0.5], [0.9, 0.1])
    for shown in (bundle["text/plain"], Page(bundle["text/html"]).text):
        assert f"q4 differs most from full (mean KL {kl:.2g}), above all at “␣” after “!”" in shown
        assert "full (reference)" in shown
    (row,) = [line for line in bundle["text/plain"].splitlines() if "(reference)" in line]
    assert row.split()[:4] == ["full", "(reference)", "scripted", "2.00"]  # its perplexity comes first
    same = nbkit.compare({"full": coin(0.5), "copy": coin(0.5)}, text="! !")
    assert "No model differs from full" in same._repr_mimebundle_()["text/plain"]


def test_a_comparison_of_one_token_says_why_it_has_no_figures():
    comparison = nbkit.compare({"full": coin(0.5), "other": coin(0.25)}, text=" ")
    assert "The text is one token" in comparison._repr_mimebundle_()["text/plain"]


def test_a_comparison_without_kl_says_what_it_can():
    comparison = nbkit.compare({"full": coin(0.5), "other": coin(0.25)}, text="    ")
    full, other = comparison.readings
    for changes, sentence in [
        ({"same_context": False}, "other needs 2.000 bits a byte for this text, where full needs 1.000."),
        ({"tokens": None}, "No model can be measured against full"),
    ]:
        limited = replace(comparison, readings=[full, replace(other, kl=None, **changes)])
        assert sentence in limited._repr_mimebundle_()["text/plain"]
