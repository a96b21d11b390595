"""Tuning, on a scripted model whose examples help when it is unsure and mislead when it is sure."""

import itertools
import pickle
import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbkit import NbkitError
from nbkit.simit import SIMITConfig
from nbkit.simit.tuning import RowAnswers, reachable_subsets
from tests.support.imaginer import PICTURE, batch, scripted

ROWS = 20
FRAME = pd.DataFrame(
    {
        "image": [PICTURE] * ROWS,
        "question": [f"{'unsure' if row % 2 else 'sure'} {row}?" for row in range(ROWS)],
        "answer": [["right", "correct"]] * ROWS,
    },
    index=[f"row {row}" for row in range(ROWS)],
)
SCORED = {"good": 0.15, "bad": 0.8}  # the usual band keeps just the wrong one


def world(*, helps=True, **config):
    numbers = itertools.count()

    def triplets(call):
        kinds = ["bad", "good"][-int(call.text.split()[1]) :]
        return batch(*({"question": f"Q{next(numbers)}?", "answer": kind, "description": "d"} for kind in kinds))

    def final(call):
        return "right" if helps and "unsure" in call.text and "Answer: bad" not in call.text else "wrong"

    script = {
        "first": lambda call: ("wrong", 0.3) if "unsure" in call.text else ("right", 0.7),
        "triplets": triplets,
        "scored": lambda call: SCORED[call.scored],
        "final": final,
    }
    return scripted(script, image_generator=lambda _: PICTURE, skills=["natural"], k_max=2, **config)


def rows_in(calls):
    return [f"row {re.search(r'sure ([0-9]+)', call.text)[1]}" for call in calls]


def test_tuning_finds_the_budget_and_band_and_scores_them_on_other_rows(capfd):
    simit, model = world()
    tuning = simit.tune(FRAME)
    config, held = tuning.config, tuning.to_frame()
    assert (config.budget(0.7), config.budget(0.3) > 0) == (0, True)
    assert (config.in_band(0.15), config.in_band(0.8)) == (True, False)
    assert simit.config == config
    unsure = FRAME.loc[held.index, "question"].str.startswith("unsure")
    assert (len(held), tuning.tuning_rows, tuning.score, tuning.tuning_score) == (6, 14, 1, 1)
    assert 0 < tuning.plain_score == pytest.approx(1 - unsure.mean()) != 1
    assert tuning.cost == pytest.approx(unsure.mean() * config.budget(0.3))
    assert sorted(rows_in(model.of("first"))) == sorted(FRAME.index)  # once each, whatever the trials
    assert set(rows_in(model.of("first"))[-6:]) == set(held.index)
    assert len([row for row in rows_in(model.of("final")) if row not in held.index]) == 14 * 3
    assert len(tuning.trials) == 102
    assert tuning.trials["score"][1] == 0  # the config that it began with
    assert "6 rows held out" in pickle.loads(pickle.dumps(tuning))._repr_mimebundle_()["text/html"]
    assert capfd.readouterr() == ("", "")

    model.calls.clear()
    capped = simit.tune(FRAME, max_cost=0.1, trials=20, metric=lambda said, accepted: said in accepted)
    assert sorted(rows_in(model.of("first"))) == sorted(held.index)  # the rest were looked up
    assert (capped.config.enabled, capped.cost, capped.score) == (False, 0, tuning.plain_score)
    assert capped.trials["score"].max() > capped.tuning_score


def test_if_nothing_beats_the_plain_answer_imagining_is_turned_off():
    simit, _ = world(helps=False)
    tuning = simit.tune(FRAME[:6], trials=15, metric="contains")
    assert simit.answer(PICTURE, "unsure 1?").budget == 0
    assert "imagining is off" in tuning._repr_mimebundle_()["text/plain"]


def test_rows_that_were_finished_before_a_failure_are_not_run_again():
    simit, model = world()
    usual = model._script["first"]
    model._script["first"] = [usual] * 7 + [OSError("gone")]
    with pytest.raises(NbkitError, match="gone"):
        simit.tune(FRAME, trials=1)
    model._script["first"], model.calls = usual, []
    simit.tune(FRAME, trials=1)
    assert len(model.of("first")) <= ROWS - 4


shares = st.sampled_from([0, 0.1, 0.25, 0.5, 0.75, 1])


@given(st.lists(shares, max_size=5), shares, shares, shares)
def test_every_subset_that_a_trial_can_ask_for_has_been_answered(confidences, p0, one, other):
    config = SIMITConfig(t_low=min(one, other), t_high=max(one, other), k_max=5)
    assert RowAnswers(p0, confidences, {}).subset(config) in {(), *reachable_subsets(confidences)}


@pytest.mark.parametrize(
    ("frame", "options", "complaint"),
    [
        (FRAME, {"answers": "answr"}, "Did you mean answer"),
        (FRAME, {"metric": "exact"}, "no metric called"),
        (FRAME, {"holdout": 1}, "holdout"),
        (FRAME[:1], {}, "two rows"),
        (FRAME.assign(answer=[*["a"] * 19, None]), {}, "'row 19'.*no reference"),
        (FRAME.assign(image="missing.png"), {}, "'row 0'.*missing.png"),
        (FRAME, {"metric": "multiple_choice"}, "option letter"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(frame, options, complaint):
    simit, model = world()
    with pytest.raises(NbkitError, match=complaint):
        simit.tune(frame, **options)
    assert not model.calls


def test_an_answer_that_repeats_a_written_list_is_right():
    simit, _ = scripted(
        {"first": lambda _: ('["a", "b"]', 0.99)}, skills=["shapes"], enabled=False, k_max=1, attempts=1
    )
    assert simit.tune(FRAME[:4].assign(answer='["a", "b"]'), trials=2).plain_score == 1
