"""The views of a model's inside, without a browser."""

import base64
import io
import json
import math
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import nbkit
from nbkit.core.errors import InputError
from nbkit.views.labels import token_label
from nbkit.views.markup import BLUE
from nbkit.views.scales import shade
from tests.support import layered
from tests.support.hostile import HOSTILE
from tests.views.test_views import EXPORTED, Page

SEEN = ["a", *["[media]"] * 64, "b", "c"]


def every_view(heads=3, positions=None, **about):
    attention = layered.attention(heads, alike=True, **about)
    results = [
        layered.lens(**about),
        layered.lens(about["tokens"][0], **about),
        layered.patching(**about),
        layered.activations(**about),
        attention,
    ]
    views = [result.show(positions=positions) for result in results]
    return [*views, layered.patching(heads, **about).show(), attention.head(0, 0, positions=positions)]


def row(view, start):
    (found,) = [line.split() for line in view.text.splitlines() if line.lstrip().startswith(start)]
    return found


def strips(view):
    """Each layer's picture, as RGBA."""
    files = [io.BytesIO(base64.b64decode(each)) for each in re.findall("base64,([^']*)", view.html)]
    return [np.array(Image.open(file).convert("RGBA")) for file in files]


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_tokens_and_names_stay_text(text):
    model = nbkit.ModelInfo(source=text, backend=text)
    direction = nbkit.Direction(vector=[1], layer=0, model=model)._repr_mimebundle_()["text/html"]
    views = every_view(tokens=[text] * 4, model=model)
    plot = layered.lens(tokens=[text] * 4, model=model).plot()
    for html in [direction, plot._repr_mimebundle_()["text/html"], *(view.html for view in views)]:
        page = Page(html)
        assert page.tags <= EXPORTED | {"style", "details", "summary", "img"}
        assert page.attributes <= {"class", "style", "title", "colspan", "src", "alt"}
        assert all(source.startswith("'data:image/png") for source in re.findall(r"<img src=(\S*)", html))
    assert not {"\x1b", "\u202e"} & set("".join(view.html + view.text for view in views))
    assert not set("<$\\") & set(plot.data[0].name)


@pytest.mark.parametrize("positions", [None, slice(None)])
@pytest.mark.parametrize("filler", ["", "'\"&\0😀" * 200], ids=["short", "hostile"])
def test_no_view_is_over_500_kb_and_each_says_what_it_left_out(filler, positions):
    tokens = [f"{filler}{number % 500}" for number in range(2000)]
    *by_token, overview, by_head, head = every_view(64, positions, tokens=tokens, layers=range(80))
    for view in [*by_token, overview, by_head, head]:
        assert len(json.dumps(view._repr_mimebundle_())) <= 500_000
    for view in [*by_token, head]:
        assert re.search(r"Showing .*\d+ of 2,000 tokens.*positions=slice", view.text)
    assert len(strips(overview)) == 80
    assert "evenly spaced tokens" in overview.text
    assert "Showing" not in by_head.text


def test_an_overview_of_thousands_of_unlike_heads_fits():
    view = layered.attention(64, tokens="abcdefghijklmnopqrstuvwx", layers=range(80)).show()
    assert len(json.dumps(view._repr_mimebundle_())) <= 500_000
    assert len(strips(view)) == 80


@pytest.mark.parametrize("tokens", [["a"], ["[media]"] * 3, ["[media]", "[media]", "a"]])
def test_the_least_of_texts_can_be_shown(tokens):
    attention = layered.attention(tokens=tokens, layers=[0])
    views = [make(tokens=tokens, layers=[0]).show() for make in (layered.lens, layered.activations)]
    for view in [*views, attention.show()]:
        assert "tiny · scripted · 1 layer" in view.text
        assert "nan" not in view.text


def test_the_lens_shows_each_layers_top_token_and_when_the_target_wins():
    lens = layered.lens(" Paris", tokens=["France", " is"], layers=(9, 2, 5, 7))
    lens.top_tokens[:, 1, 0], lens.ranks[:, 1] = [" Paris", " Paris", " the", " Paris"], [1, 1, 1200, 1]
    lens.logprobs[0, 1] = lens.top_logprobs[0, 1, 0] = math.log(0.7)
    view = lens.show(positions=-1)
    assert "After “␣is” (1), “␣Paris” is the likeliest token from layer 7 on, and has 70% at layer 9." in view.text
    assert re.search(r"layer 2 +␣Paris\n5 +␣the\n7 +␣Paris\n9 +␣Paris\ntarget +␣Paris\n +70%", view.text)
    assert row(view, "1 ␣is") == ["1", "␣is", "1", "1.2k", "1", "1"]
    assert any(
        re.match(r"layer 9.*\n70%\t␣Paris\n.*target: 70%, rank 1$", each, re.S) for each in Page(view.html).titles
    )
    lens.ranks[0, 1], lens.top_tokens[0, 1, 0] = 2, " a"
    assert "“␣Paris” has rank 2 and 70% at layer 9, where the likeliest is “␣a”." in lens.show().text


@pytest.mark.parametrize(("layers", "whole"), [((0, 1, 2), True), ((0, 1, 5), False), ((4, 5, 6), False)])
@pytest.mark.parametrize("answer_start", [None, 1])
def test_the_lens_claims_nothing_of_layers_that_it_has_not_read(layers, whole, answer_start):
    lens = layered.lens(layers=layers, answer_start=answer_start)
    lens.ranks[:] = 1
    assert f"from layer {layers[0]} on" in (text := lens.show().text)
    assert ("only the layers that were read" in text) != whole


def test_the_lens_of_a_one_token_answer_is_about_that_token():
    assert "After “?” (1), “yes” has rank" in layered.lens(tokens=["so", "?", "yes"], answer_start=2).show().text


def test_weights_that_are_nan_are_no_finding():
    attention = layered.attention(tokens="abcd")
    attention.weights[1, :, 2:] = attention.weights[2] = np.nan
    view = attention.head(1, 0)
    assert (row(view, "3 d"), "nan%" in view.html + view.text) == (["3", "d", *"––––"], False)
    with pytest.raises(InputError, match="or their weights are NaN"):
        attention.head(2, 0)


def test_the_plot_of_the_lens_leaves_gaps_where_a_rival_is_unknown():
    lens = layered.lens(tokens=["a", "b"], layers=(4, 1))
    lens.top_ids[:, 1], lens.top_tokens[:, 1] = [range(5), range(5, 10)], [list("vwxyz"), list("klmno")]
    lens.top_logprobs[:, 1] = np.log([[0.9, 0.01, 0.01, 0.01, 0.01], [0.5, 0.1, 0.1, 0.1, 0.1]])
    target, first, second, *_ = lens.plot().data
    assert (target.name, target.x, target.y) == ("a", (1, 4), pytest.approx(np.exp(lens.logprobs[::-1, 1])))
    assert (first.name, first.y, second.name, second.y) == ("v", (None, 0.9), "k", (0.5, None))
    assert not layered.lens(tokens=SEEN).plot(3).data


def test_a_generation_shows_its_answer_and_a_text_its_end():
    tokens = [f"t{number}" for number in range(200)]
    assert "(positions 168 to 199)" in layered.lens(tokens=tokens).show().text
    answered = layered.lens(tokens=tokens, answer_start=100)
    assert "(positions 99 to 130)" in answered.show().text  # position 99 predicts the answer's first token
    answered.ranks[1:, 99], answered.ranks[2:, 100], answered.ranks[[0, 3], 198], answered.ranks[:, 199] = 1, 1, 1, 1
    assert (
        "3 of the answer’s 100 tokens are the likeliest, and half of those are so from layer 2" in answered.show().text
    )
    assert "(positions 10 to 59)" in answered.show(positions=range(10, 60)).text
    assert "(positions 100 to 199)" in layered.attention(tokens=tokens, answer_start=100).show().text
    assert "(position 199)" in layered.activations(tokens=tokens, answer_start=200).show().text


def test_an_image_is_one_row_without_values_and_one_column_with_their_sum():
    attention = layered.attention(tokens=SEEN)
    attention.weights[1, 2, 66] = [0.2, *[0.01] * 64, 0.16, 0]
    view = attention.head(1, 2)
    assert row(view, "1 [media]") == ["1", "[media]×64", "–", "–"]
    assert row(view, "66 c") == ["66", "c", "20", "64", "16", "0"]
    assert "From “c” (66), the attention goes 64% to “[media]×64” (1), 20% to “a” (0), 16% to “b” (65)." in view.text
    assert row(attention.head(1, 2, positions=-1), "66 c") == ["66", "c", "20", "64", "16", "0"]
    assert row(layered.activations(tokens=SEEN).show(), "1 [media]")[2:] == ["–"] * 4


def test_a_head_adds_up_the_tokens_for_which_it_has_no_room():
    attention = layered.attention(1, tokens=[f"t{number}" for number in range(100)], layers=[0])
    attention.weights[0, 0, 99] = 0
    attention.weights[0, 0, 99, [0, 20, 30, 98]] = 0.1, 0.2, 0.3, 0.4
    view = attention.head(0, 0, positions=[98, 99])
    assert row(view, "99 t99") == ["99", "t99", "10", "50", "40", "0"]
    assert "50.0% to the tokens left out, most to “t30” (30)" in Page(view.html).titles


def test_the_overview_tells_weight_from_the_first_token_from_nothing_and_from_no_value():
    heads = np.array([np.eye(4)[[0, 0, 1, 2]], np.eye(4)[[0] * 4], np.full((4, 4), np.nan)], np.float32)
    attention = nbkit.Attention(**layered.common("abcd", (6, 2)), weights=np.stack([heads, heads * np.nan]))
    view = attention.show()
    (strip,) = strips(view)
    centres = np.array([1, 3, 5, 7]) * len(strip) // 8
    previous, resting, absent = (each[centres][:, centres] for each in np.split(strip, 3, axis=1))
    assert previous[2, 1].tolist() == [0x3B, 0x8E, 0xD0, 255]
    assert previous[1, 3, 3] == 0 < previous[3, 1, 3] < 20
    assert (resting[:, 0, :3] == 0x88).all()
    assert not absent[..., 3].any()
    assert "no attention" in view.html
    assert row(view, "6 ") == ["6", "33", "100", "–"]
    assert "Heads that look at the previous token: 6.0 (100%), 6.1 (33%)" in view.text
    assert "These layers have no attention, or its weights are NaN." in attention.show(layers=2).text
    with pytest.raises(InputError, match="Layer 2 of tiny has no attention heads"):
        attention.head(2, 0)
    with pytest.raises(InputError, match="A head in layer 6 of tiny must be a whole number from 0 to 1"):
        attention.head(6, 2)


def test_patching_is_centred_on_zero_and_names_the_strongest_heads():
    effects = np.array([[0.4, 0.0, -0.4], [0.2, np.nan, 0.001]])
    patching = replace(layered.patching(heads=3, layers=(8, 10)), effects=effects)
    view = patching.show()
    tints = {head: style for style, head in re.findall(r"padding:0;([^']*)' title='([\d.]+):", view.html)}
    restoring, opposing, half = (bytes.fromhex(tints[head][-8:]) for head in ("8.0", "8.2", "10.0"))
    assert restoring[0] > restoring[2]  # orange
    assert opposing[2] > opposing[0]  # blue
    assert restoring[3] == opposing[3] > half[3]
    assert tints["8.1"] == tints["10.2"]
    assert "Restoring most: 8.0 (0.40), 10.0 (0.20). Working against it: 8.2 (-0.40)." in view.text
    assert "The corrupted text has “␣John” (2) for “␣Paul”." in view.text
    assert row(view, "10 ") == ["10", "0.20", "–", "0.00"]
    assert "Incomplete" not in view.text
    assert "Incomplete: only 5 of 6 cells" in replace(patching, complete=False).show().text
    assert "No single piece" in replace(patching, effects=effects / 100).show().text


def test_patching_a_long_text_keeps_the_tokens_that_matter():
    patching = layered.patching(tokens=[f"t{number}" for number in range(500)])
    patching.effects[:] = 0
    patching.effects[0, 2] = patching.effects[3, 250] = 1
    patching.effects[:3, 250] = 0.9, 0.1, 0.6
    view = patching.show()
    assert row(view, "2 t2") == ["2", "t2", "←", "␣Paul", "1.00", "0.00", "0.00", "0.00"]
    assert "“t2” (2) in layer 0 (1.00), “t250” (250) in layers 2 to 3 (up to 1.00)." in view.text
    assert row(view, "250 t")[-1] == "1.00"
    assert row(view, "499 t")[-1] == "0.00"


def test_a_direction_is_set_against_the_stream():
    direction = pickle.loads(pickle.dumps(nbkit.Direction(vector=[3, 4], layer=2, stream_norm=20.0)))
    text = direction._repr_mimebundle_()["text/plain"]
    assert "layer 2, length 5, 25% of the stream’s length" in text
    assert "At a strength of 4," in text
    assert "changes nothing" in replace(direction, vector=[0, 0])._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 0}, "has no layer 0, only 4 to 7"),
        ({"layers": "4"}, "layers must be"),
        ({"layers": []}, "layers must be"),
        ({"positions": 12}, "among 12 tokens must be a whole number from -12 to 11"),
        ({"positions": slice(20, 30)}, "selects no token"),
        ({"positions": slice("a", None)}, "positions must be"),
        ({"positions": 1.5}, "positions must be"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        layered.lens(layers=range(4, 8)).show(**options)


def test_every_token_has_a_label_that_can_be_seen():
    labels = {
        " a\n": "␣a↵",
        "": "∅",
        " " * 16: "␣×16",
        "\u200b": "⟨U+200B⟩",
        "\xa0": "⟨U+00A0⟩",
        "\u0301": "◌\u0301",
        r"\xe2\x80": r"\xe2\x80",
        " שלום": "␣שלום\u200e",
        "語" * 30: "語" * 8 + "…",
    }
    assert {text: token_label(text) for text in labels} == labels


def test_a_shade_is_never_fainter_than_that_of_a_smaller_value():
    opacities = [int(shade(BLUE, step / 100)[-2:], 16) for step in range(101)]
    assert opacities == sorted(opacities)
    assert 0 < opacities[0] < opacities[-1] < 180  # text stays readable on the strongest
