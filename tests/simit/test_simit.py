"""Each branch of SIMIT, with a scripted model."""

import json
import pickle
import re
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import nbkit
from nbkit import NbkitError
from nbkit.core.errors import InputError
from nbkit.models.base import client_of
from nbkit.simit import SIMIT, SIMITConfig, Skill, register_skill, registry, skills
from nbkit.simit.method import answer_live
from tests.support.imaginer import HANG, PICTURE, QUESTION, batch, imaginer, scripted, triplet
from tests.support.simit_specs import SPECS

UNSURE = ("three", 0.6)  # a budget of 2; the usual script's is 1
RAGGED = json.dumps({"columns": ["a", "b"], "rows": [["1"]]})


def run(script=None, **config):
    simit, model = scripted(script, **config)
    return simit.answer(PICTURE, QUESTION), model


def reasons(result):
    return [example.reason for example in result.candidates]


def test_a_sure_answer_stands_and_nothing_is_imagined():
    result, model = run({"first": (" three", 0.9)})
    assert (result.answer, result.p0, result.budget, result.final) == ("three", pytest.approx(0.9), 0, None)
    (call,) = model.calls
    assert (call.parts, call.config.temperature, call.config.max_tokens) == ([PICTURE, QUESTION], 0, 128)


def test_an_unsure_answer_is_given_again_after_the_examples_in_one_turn():
    result, model = run({"first": UNSURE})
    assert (result.first.text, result.budget, result.answer, result.stop_reason) == ("three", 2, "five", "completed")
    one, two = result.examples
    assert (one.skill, one.spec, one.score, one.confidence) == ("shapes", SPECS["shapes"][0], 80, pytest.approx(0.5))
    assert one.image == skills()["shapes"].draw(one.spec)
    (final,) = model.of("final")
    solved = [f"Question: How many stars are in sky {n}?\nAnswer: 5\n\n" for n in (0, 1)]
    assert final.parts == [one.image, solved[0], two.image, solved[1], PICTURE, QUESTION]
    assert (final.turns, final.config.temperature) == (1, 0)
    (synthesis,) = model.of("triplets")
    assert synthesis.images == [PICTURE]
    assert [call.stage for call in model.calls if QUESTION in call.text] == ["first", "final"]
    assert model.of("spec")[0].config.schema == skills()["shapes"].schema
    assert model.of("critic")[0].images == [one.image]
    assert 'three purple triangles.\nJSON: {"shapes": [{"count": 3, "color": "purple"' in model.of("spec")[0].text
    brief = f"{one.question}\nGive a very brief answer."
    assert ([one.image, brief], "5") in [(call.parts, call.scored) for call in model.of("scored")]
    assert (result.cost.requests, result.cost.prompt_tokens) == (len(model.calls), 10 * len(model.calls))
    assert list(pickle.loads(pickle.dumps(result)).to_frame()["status"]) == ["kept", "kept"]


@pytest.mark.parametrize(
    ("first", "config"), [(("three", None), {}), ("", {}), (("three", 0.99), {"use_aba": False})], ids=str
)
def test_without_a_confidence_to_go_by_the_budget_is_k_max(first, config):
    assert len(run({"first": first}, k_max=3, **config)[0].examples) == 3


def test_decomposed_synthesis_takes_three_calls_and_stops_at_a_repeated_question():
    questions = ["Question: Is it red?", "is it  RED ?", "Is it big?"]
    result, model = run({"question": questions, "scored": [0.1, 0.5]}, synthesis="decomposed")
    whole = ["question", "answer", "description", "route", "spec", "critic", "scored"]
    assert model.stages == ["first", *whole, "question", *whole, "final"]
    assert reasons(result) == ["Too hard: below 0.2.", "The question is a repeat.", None]
    assert ["Is it red?" in call.text for call in model.of("question")] == [False, True, False]
    assert all(call.images == [PICTURE] for stage in whole[:4] for call in model.of(stage))
    assert skills()["table"].description not in model.of("route")[0].text


def test_a_repeat_or_a_bad_example_in_a_batch_spoils_only_its_own_slot():
    opening = batch(triplet(0), triplet(0), {"question": "Why?"})
    script = {"first": ("three", 0.1), "triplets": [opening, *(batch(triplet(n)) for n in (1, 2, 3))]}
    result, _ = run(script)
    assert [(example.slot, example.attempt) for example in result.examples] == [(0, 0), (1, 1), (2, 1), (3, 1)]
    assert list(filter(None, reasons(result))) == [
        "The question is a repeat.",
        "The model's example is unusable: it has no answer.",
        "The model wrote too few examples.",
    ]


def test_diversity_rotates_through_nine_kinds():
    kinds = ["counting", "color", "position", "object", "action", "text", "yes or no", "comparison", "scene"]
    _, model = run({"scored": 0.1}, diversity=True, synthesis="decomposed", attempts=10, skills=["shapes"])
    for call, kind in zip(model.of("question"), [*kinds, "counting"], strict=True):
        assert kind in call.text.partition("Ask about")[2]
    assert "2 is about colors" in run({"first": UNSURE}, diversity=True)[1].of("triplets")[0].text
    assert "about" not in run()[1].of("triplets")[0].text


def test_a_spec_that_fails_goes_back_with_its_fault_twice_at_most():
    result, model = run({"route": "table", "spec": "{", "repair": [RAGGED, json.dumps(SPECS["table"][0])]})
    assert result.examples[0].spec == SPECS["table"][0]
    first, second = (call.text for call in model.of("repair"))
    assert "not whole JSON" in first
    assert f"{RAGGED}\nThat failed: each row must have 2 cells" in second
    result, model = run({"route": "table", "spec": RAGGED, "repair": RAGGED}, attempts=1)
    assert (len(model.of("repair")), result.answer) == (2, "three")
    assert "2 cells" in reasons(result)[0]


def test_the_critic_passes_50_and_only_the_later_attempts_are_revised():
    result, model = run({"critic": "49"})
    assert [example.rounds for example in result.candidates] == [1, 1, 5, 5]
    assert (len(model.of("revision")), model.of("scored"), result.answer, result.final) == (8, [], "three", None)
    result, model = run({"critic": ["49", "50"]}, cheap_attempts=0)
    (example,) = result.candidates
    assert (example.status, example.score, example.rounds) == ("kept", 50, 2)
    assert example.description == "Five big red stars on white."
    assert example.description in model.of("spec")[1].text
    assert ["Stars, take 0." in call.text for call in model.of("critic")] == [True, True]


def test_a_group_of_shapes_that_the_model_repeats_is_drawn_once():
    (group,) = SPECS["shapes"][0]["shapes"]
    result, _ = run({"spec": json.dumps({"shapes": [group] * 5})})
    assert result.examples[0].image == skills()["shapes"].draw({"shapes": [group]})


def test_the_filter_keeps_what_is_neither_too_hard_nor_too_easy():
    result, model = run({"first": (" three", 0.7), "scored": [0.19, 0.91, None, 0.89]})
    assert reasons(result) == [
        "Too hard: below 0.2.",
        "Too easy: above 0.9.",
        "Its answer's confidence is unknown.",
        None,
    ]
    assert model.of("scored")[0].scored == " 5"  # as this model begins an answer
    assert len(model.of("final")[0].images) == 2


@pytest.mark.parametrize(
    ("config", "stages"),
    [
        ({"enabled": False}, ""),
        ({"use_router": False}, "triplets spec critic scored final"),
        ({"skills": ["shapes"]}, "triplets spec critic scored final"),
        ({"skills": ["table"], "repairs": 0, "attempts": 1}, "triplets spec"),
        ({"use_critic": False}, "triplets route spec scored final"),
        ({"use_filter": False}, "triplets route spec critic final"),
        ({"use_examples": False}, "triplets route spec critic scored"),
        ({"time_limit_s": 0}, ""),
    ],
    ids=str,
)
def test_each_stage_can_be_switched_off(config, stages):
    assert run(**config)[1].stages == ["first", *stages.split()]


def test_a_user_s_skill_is_offered_to_the_router(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", "navy"]}}, "required": ["colour"]}
    swatch = Skill(
        name="swatch", description="a colour", schema=schema, draw=lambda s: Image.new("RGB", (9, 9), s["colour"])
    )
    register_skill(swatch)
    result, model = run({"route": "swatch", "spec": '{"colour": "navy"}'})
    assert result.examples[0].image.getpixel((0, 0)) == (0, 0, 128)
    (route,) = model.of("route")
    assert ("swatch: a colour" in route.text, route.images) == (True, [PICTURE])
    assert all(re.fullmatch(route.config.regex, name) for name in (*SPECS, "swatch", " Swatch."))


def test_natural_pictures_come_from_the_image_generator():
    painted, asked = Image.new("RGB", (9, 9), "pink"), []

    def pipeline(description):
        asked.append(description)
        if len(asked) == 1:
            raise RuntimeError("out of memory")
        return SimpleNamespace(images=[painted])

    result, model = run({"route": "natural"}, image_generator=pipeline)
    assert reasons(result) == ["The image generator failed: out of memory.", None]
    assert (result.examples[0].image, asked[1], model.of("spec")) == (painted, "Stars, take 1.", [])
    assert run(image_generator=lambda _: painted, skills=["natural"])[0].examples[0].image == painted


def test_an_imagined_picture_is_held_to_the_models_pixel_limit():
    simit, model = scripted(image_generator=lambda _: Image.new("RGB", (100, 100)), skills=["natural"], attempts=1)
    client_of(simit.vlm).max_pixels = 5000
    (reason,) = reasons(simit.answer(PICTURE, "What is it?", seed=0))
    assert reason.startswith("The limit is 5,000 pixels, and the image has 100 × 100.")
    assert not model.of("critic")


def test_a_backend_without_constraints_is_read_leniently():
    spec = f"Here:\n```json\n{json.dumps(SPECS['text'][0])}\n```"
    result, model = run(
        {
            "options": ["temperature"],
            "route": "Use Text.",
            "spec": spec,
            "critic": ["I see nothing: no.", "Yes, it is."],
        }
    )
    assert [(example.skill, example.score) for example in result.candidates] == [("text", 0), ("text", 100)]
    assert not any(call.config.constraint for call in model.calls)


JUNK = ["", "?", "{}", "[1]", "null", "-5", "9" * 5000, '{"examples": [7]}', '{"shapes": []}', "[" * 5000]
JUNK += [batch({"question": "\ud800 a", "answer": "\ud800 a", "description": "a"}), "__import__('os').abort()"]
STAGES = ["triplets", "question", "answer", "description", "route", "spec", "critic", "revision"]


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from(STAGES), st.sampled_from(JUNK) | st.text(max_size=9), min_size=1),
    st.sampled_from(["batch", "decomposed"]),
    st.booleans(),
)
def test_unusable_output_costs_an_attempt_and_never_raises_or_loops(script, synthesis, use_filter):
    script = {"repair": script.get("spec", ""), "route": "natural", **script}
    config = {"synthesis": synthesis, "use_filter": use_filter, "rounds": 2, "image_generator": lambda _: PICTURE}
    result, _ = run(script, **config)
    assert result.answer == ("five" if result.examples else "three")
    assert len(result.candidates) <= 4
    assert all(example.reason for example in result.candidates if example.status != "kept")
    result._repr_mimebundle_()["text/html"].encode()


@pytest.mark.parametrize("stage", ["triplets", "route", "spec", "critic"])
def test_each_attempt_is_spent_before_the_first_answer_stands(stage):
    result, _ = run({stage: "Sorry.", "repair": "Sorry."})
    assert ([example.status for example in result.candidates], result.answer) == (["dropped"] * 4, "three")
    assert 'synthesis="decomposed"' in result._repr_mimebundle_()["text/plain"]


def test_an_example_that_does_not_fit_the_context_is_left_out():
    script = {"first": UNSURE, "final": lambda call: InputError("Too long.") if len(call.images) > 2 else "five"}
    result, _ = run(script)
    assert (result.answer, reasons(result)) == ("five", [None, "The final prompt was refused with it. Too long."])


def stuck_on_the_second(call):
    return HANG if "take 1" in call.text else "shapes"


def test_at_the_time_limit_the_examples_so_far_are_used(monkeypatch):
    simit, model = scripted({"first": UNSURE, "route": stuck_on_the_second}, time_limit_s=50)
    clock = SimpleNamespace(
        perf_counter=lambda: 60 * any(e.status == "kept" for e in seen[-1].candidates) if seen else 0
    )
    seen = []
    monkeypatch.setattr("nbkit.simit.coroutines.time", clock)
    monkeypatch.setattr("nbkit.simit.query.time", clock)
    result = answer_live(simit, [PICTURE, QUESTION], {}, seen.append)
    assert (result.timed_out, result.answer, reasons(result)) == (True, "five", [None, "The time limit was reached."])
    assert all(call.cancelled.is_set() for call in model.calls)


def test_speculative_attempts_race_and_the_loser_is_cancelled():
    script = {"triplets": [batch(triplet(1)), batch(triplet(2))], "route": stuck_on_the_second}
    result, model = run(script, speculative=1)
    assert (result.answer, reasons(result)) == ("five", ["Another attempt filled its slot first.", None])
    assert all(call.cancelled.is_set() for call in model.calls)


def test_an_interrupt_keeps_the_examples_so_far():
    simit, model = scripted({"first": UNSURE, "route": stuck_on_the_second})

    def interrupt(result):
        if result.examples:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        answer_live(simit, [PICTURE, QUESTION], {}, interrupt)
    (result,) = simit.last
    assert (result.stop_reason, result.answer, reasons(result)) == ("user", "three", [None, "Interrupted."])
    assert all(call.cancelled.is_set() for call in model.calls)


def test_a_failing_engine_raises_and_the_work_is_kept():
    simit, _ = scripted({"final": OSError("gone")})
    with pytest.raises(NbkitError, match="gone"):
        simit.answer(PICTURE, QUESTION)
    assert (simit.last[0].stop_reason, len(simit.last[0].examples), simit.last[0].answer) == ("error", 1, "three")


def test_the_requests_of_a_batch_overlap_and_its_order_is_kept():
    everyone = threading.Barrier(3, timeout=30)

    def at_once(reply):
        return lambda call: (everyone.wait(), reply(call))[1]

    script = {"critic": at_once(lambda _: "80"), "final": at_once(lambda call: call.parts[-1].upper())}
    simit, _ = scripted(script)
    assert [result.answer for result in simit.answer_batch([PICTURE] * 3, ["a", "b", "c"])] == ["A", "B", "C"]
    simit, model = scripted({"first": ("sure", 0.7)}, use_router=False, use_critic=False, use_filter=False)
    simit.answer_batch([PICTURE] * 2, ["a", "b"], concurrency=1)
    assert model.stages == ["first", "triplets", "spec", "final"] * 2
    assert simit.answer_batch([], []) == []


def test_a_seed_repeats_a_run_and_options_reach_only_the_answers():
    def asked(**options):
        simit, model = scripted()
        result = simit.answer(PICTURE, QUESTION, **options)
        return result.seed, model.calls

    seed, drawn = asked()
    assert len({call.config.seed for call in drawn}) > 4
    assert [call.config for call in asked(seed=seed)[1]] == [call.config for call in drawn]
    assert [call.stage for call in asked(max_tokens=7)[1] if call.config.max_tokens == 7] == ["first", "final"]


@pytest.mark.parametrize(
    ("act", "complaint"),
    [
        (lambda: SIMIT("a model", SIMITConfig()), "takes images"),
        (lambda: SIMIT(imaginer()[0], {}), "SIMITConfig"),
        (lambda: scripted({"score": False}), "use_filter=False"),
        (lambda: scripted(skills=["tabel"]), "Did you mean table"),
        (lambda: scripted(skills=["natural"]), "image_generator"),
        (lambda: scripted()[0].answer(PICTURE, " "), "question is empty"),
        (lambda: scripted()[0].answer(PICTURE, "a", max_token=1), "Did you mean max_tokens"),
        (lambda: scripted()[0].answer(PICTURE, "a", raw=True), "no raw"),
        (lambda: scripted()[0].answer(PICTURE, "a", images=[PICTURE]), "no images"),
        (lambda: scripted({"options": []})[0].answer(PICTURE, "a", regex="b"), "cannot honour regex"),
        (lambda: scripted()[0].answer_batch([PICTURE], "a"), "questions must be a list"),
        (lambda: scripted()[0].answer_batch([PICTURE], ["a", "b"]), "as many"),
    ],
)
def test_bad_input_is_refused_with_its_cure(act, complaint):
    with pytest.raises(nbkit.NbkitError, match=complaint):
        act()


def test_the_picture_is_opened_once_and_every_request_shares_it():
    result, model = run()
    sent = [image for call in model.calls for image in call.images if image == PICTURE]
    assert [image is result.query[0] for image in sent] == [True] * 4
