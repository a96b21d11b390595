"""Evaluation tables as people save them. Each gives the score of a clean one, or an error that names the cause."""

import datetime
import io
import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbkit
from nbkit import GenerationConfig, NbkitError, SamplerConfig, metrics
from tests.analysis.test_evaluate import LISTED, PLAIN, SAY, flat, parrot, prompts_read, shown, table
from tests.support.scripted import END, ByteVocabulary, ScriptedEngine

WORDS = ["Oslo", "new york", "it's", 'a "b"', "x, y", "Łódź", "C++", "[1, 2]", "two\nlines", "a\\d"]
SPELLINGS = {
    "B": lambda at, _: "ABCDE"[at],
    "b": lambda at, _: "abcde"[at],
    "(B)": lambda at, _: f"({'ABCDE'[at]})",
    "[b]": lambda at, _: f"[{'abcde'[at]}]",
    "B.": lambda at, _: f"{'ABCDE'[at]}.",
    "B)": lambda at, _: f"{'ABCDE'[at]})",
    "Option B": lambda at, _: f"Option {'ABCDE'[at]}",
    "option_b": lambda at, _: f"option_{'abcde'[at]}",
    "['B']": lambda at, _: str(["ABCDE"[at]]),
    "B. text": lambda at, options: f"{'ABCDE'[at]}. {options[at]}",
    "from 0": lambda at, _: at,
    "from 1": lambda at, _: at + 1,
    "floats from 0": lambda at, _: float(at),
    "floats from 1": lambda at, _: at + 1.0,
    "digits from 0": lambda at, _: str(at),
    "digits from 1": lambda at, _: f"{at + 1}.0",
    "letters and numbers": lambda at, _: "B" if at == 1 else str(at + 1),
    "text": lambda at, options: options[at],
    "TEXT": lambda at, options: options[at].upper(),
}


def through_csv(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)), **options)


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


STORES = {
    "as it is": lambda frame: frame,
    "padded": lambda frame: frame.assign(answer=[f" {key}\xa0" for key in frame.answer]),
    "categorical": lambda frame: frame.astype({"answer": "category"}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "csv": through_csv,
    "csv with an empty row": lambda frame: through_csv(frame.reindex([*frame.index, -1])),
    "csv of arrays": lambda frame: through_csv(frame.assign(choices=frame.choices.map(np.array))),
}


def references(frame, template="{{question}}", **options):
    result = nbkit.evaluate(flat().llm(), frame, template, **options)
    return "".join("/".join(each) or "-" for each in result.to_frame().references)


def exam(keys, options=("w", "x", "y", "z")):
    return pd.DataFrame({"question": "q", "choices": [list(options)] * len(keys), "answer": keys})


def scores(said, answers, **options):
    frame = pd.DataFrame({"sure": 0.9, "say": said, "answer": answers})
    return list(nbkit.evaluate(parrot(), frame, SAY, **options).to_frame().score)


@pytest.fixture(scope="module")
def follower():
    """It finds likeliest the letter that its question is."""

    def logits(history, _):
        row = np.zeros(257)
        row[history[0] if history else 0] = 5
        return row

    with ScriptedEngine(ByteVocabulary(), logits).llm() as llm:
        yield llm


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_a_key_column_gives_the_same_score_in_each_spelling(follower, spelling, seed):
    random = np.random.default_rng(seed)
    options = [random.choice(WORDS, random.integers(2, 6), replace=False).tolist() for _ in range(5)]
    keys = [0, len(options[1]) - 1, *(int(random.integers(len(each))) for each in options[2:])]
    picks = [int(random.integers(len(each))) for each in options]
    written = list(map(SPELLINGS[spelling], keys, options))
    frame = pd.DataFrame({"question": ["ABCDE"[at] for at in picks], "choices": options, "answer": written})
    for name, store in STORES.items():
        rows = nbkit.evaluate(follower, store(frame), "{{question}}").to_frame()
        assert list(rows.references) == [["ABCDE"[at]] for at in keys], name
        assert list(rows.score) == [key == pick for key, pick in zip(keys, picks, strict=True)], name


@pytest.mark.parametrize(
    ("frame", "readings"),
    [
        (exam([1, 2, 3]), {"from_0": "BCD", "from_1": "ABC"}),
        (exam(["B", "2"]), {"from_0": "BC", "from_1": "BB"}),
        (exam(["B", 2]), {"from_0": "BC", "from_1": "BB"}),
        (exam([2], [3, 1, 2, 5]), {"from_1": "B", "text": "C"}),
        (exam(["1"], "3125"), {"from_1": "A", "text": "B"}),
        (exam(["C"], "KCED"), {"letters": "C", "text": "B"}),
        (exam([0, 4, 1]), {"from_0": "A-B", "from_1": "-DA"}),
        (exam(["B", "x"]), {"letters": "B-", "text": "-B"}),
    ],
)
def test_two_readings_are_named_and_an_option_settles_them(frame, readings):
    with pytest.raises(NbkitError, match="in row") as raised:
        references(frame)
    for name, letters in readings.items():
        assert f'answers_as="{name}"' in str(raised.value)
        assert references(frame, answers_as=name) == letters


@pytest.mark.parametrize(
    ("frame", "letters", "words"),
    [
        (exam([1, 4, 2]), "ADB", "read as numbers from 1, for the options in choices"),
        (exam([1, 0, -1]), "BA-", "numbers from 0"),
        (exam(["B", "2", "4"]), "BBD", "option letters and numbers from 1"),
        (exam([2, 5], [3, 1, 2, 5]), "CD", "the options' text"),
        (exam(["C", "K"], "KCED"), "BA", "the options' text"),
        (exam(["C", "A"], "KCED"), "CA", "option letters"),
        (exam([2.5, 1200], ["1,200", "2.50"]), "BA", "the options' text"),
        (exam([True, False], ["No", "Yes"]), "BA", "the options' text"),
        (exam(["Co", "CO"], ["CO", "Co"]), "BA", "the options' text"),
        (exam(["x"], "xyx"), "A/C", "the options' text"),
    ],
)
def test_the_whole_column_decides_and_the_view_says_how(frame, letters, words):
    assert references(frame) == letters
    assert words in shown(nbkit.Evaluation.last)


def test_the_examples_keys_settle_the_frame_s():
    assert references(exam([1, 2]), examples=exam([4, 1])) == "AB"
    assert references(exam([1]), examples=exam([0, 1, 4]), answers_as="from_0") == "B"
    with pytest.raises(NbkitError, match="more than one way"):
        references(exam([0], "10"), examples=exam(["A"]))
    prompts, _ = prompts_read(exam([0]).assign(question="r"), examples=exam([2]))
    assert "Answer: C\n\nr" in prompts[0]


def spread(*names):
    return PLAIN.drop(columns="choices").join(pd.DataFrame(list(PLAIN.choices), columns=list(names)))


def with_choices(form):
    return PLAIN.assign(choices=PLAIN.choices.map(form))


FORMS = [
    spread(*"abcd"),
    spread(" A", "B ", "(C)", "D."),
    spread("option_a", "option_b", "option_c", "option_d"),
    spread("Option A", "Option B", "Option C", "Option D").assign(answer=["Option B", "Option A", "Option D"]),
    spread("choice1", "choice2", "choice3", "choice4"),
    spread("choice1", "choice2", "choice3", "choice4").assign(answer=["choice2", "choice1", "choice4"]),
    spread("ending0", "ending1", "ending2", "ending3"),
    spread("opa", "opb", "opc", "opd"),
    spread(*"ABCD").assign(E=""),
    PLAIN.rename(columns={"choices": "Choices", "answer": " ANSWER", "question": "Question "}),
    PLAIN.rename(columns={"choices": "endings"}),
    with_choices(json.dumps),
    with_choices(lambda each: np.array2string(np.array(each), max_line_width=16)),
    with_choices(lambda each: list(np.array(each))),
    with_choices(lambda each: dict(zip("ABCD", each, strict=True))),
    with_choices(lambda each: [f"{key}) {text}" for key, text in zip("ABCD", each, strict=True)]),
    with_choices(lambda each: [{"label": key, "text": text} for key, text in zip("ABCD", each, strict=True)]).assign(
        answer=list("BAD")
    ),
    with_choices(lambda each: {"text": np.array(each, object), "label": np.array(list("1234"), object)}).assign(
        answer=list("214")
    ),
]


@pytest.mark.parametrize("store", [lambda frame: frame, lambda frame: through_csv(frame, keep_default_na=False)])
@pytest.mark.parametrize("frame", FORMS)
def test_options_in_the_forms_that_sets_export(frame, store):
    prompts, result = prompts_read(store(frame))
    assert (prompts, list(result.to_frame().references)) == (LISTED, [["B"], ["A"], ["D"]])


def test_arc_s_own_labels_settle_its_numbers():
    choices = [{"text": list("wxyz"), "label": list(labels)} for labels in ("ABCD", "1234")]
    assert references(exam(["C", "2"]).assign(choices=choices)) == "CB"


def test_three_options_and_numbers_that_became_floats():
    prompts, result = prompts_read(csv("question,A,B,C,answer\nWhen?,1969,1970,2.5,1970\n,,,,\nWho?,1,2,3,3\n"))
    assert prompts[0] == "When?\nA. 1969\nB. 1970\nC. 2.5\nAnswer:"
    assert (list(result.to_frame().references), result.errors) == ([["B"], ["C"]], 0)


def test_a_name_that_begins_like_a_label_is_kept():
    frame = exam(["A", "B"]).assign(choices=[["A. thaliana", "B. subtilis"], ["x", "y"]])
    assert "A. A. thaliana" in prompts_read(frame)[0][0]


@pytest.mark.parametrize("row", ["q,w,x,y,None,A", "q,w,NA,y,z,A", "q,w,x,y,,A"])
def test_an_option_that_pandas_took_for_missing_is_never_dropped(row):
    text = f"question,A,B,C,D,answer\nfirst,w,x,y,z,B\n{row}\n"
    with pytest.raises(NbkitError, match=r"missing in row 1.*keep_default_na=False"):
        references(csv(text))
    listed = [f"{key}. {option}" for key, option in zip("ABCD", row.split(",")[1:5], strict=True) if option]
    assert prompts_read(csv(text, keep_default_na=False))[0][1] == "\n".join(["q", *listed, "Answer:"])


@pytest.mark.parametrize("template", ["{{question}}", "{{question}} {{A}} {{B}} {{C}}"])
@pytest.mark.parametrize("row", ["q,w,x,None,C", "q,None,x,y,B"])
def test_a_lost_option_does_not_hide_that_a_set_is_multiple_choice(row, template):
    with pytest.raises(NbkitError, match="missing in row 0"):
        references(csv(f"question,A,B,C,answer\n{row}\n"), template)


@pytest.mark.parametrize("store", [lambda frame: frame, pd.DataFrame.convert_dtypes, lambda f: f.astype("category")])
def test_rows_with_fewer_options_run_after_the_one_cure_that_the_error_gives(store):
    frame = store(csv("question,A,B,C,D,answer\nq,1,2,3,4,D\nr,5,6,7,,C\ns,8,9,,,A\n"))
    with pytest.raises(NbkitError, match="Option D is missing in row 1") as raised:
        references(frame)
    prompts, result = prompts_read(eval(str(raised.value).rpartition(" pass ")[2].rstrip("."), {"frame": frame}))
    assert (prompts[1:], result.errors) == (["r\nA. 5\nB. 6\nC. 7\nAnswer:", "s\nA. 8\nB. 9\nAnswer:"], 0)


def test_an_option_that_was_lost_before_the_lists_were_made_is_not_dropped():
    frame = csv("question,A,B,C,answer\nq,w,x,y,A\nr,w,x,None,B\n")
    with pytest.raises(NbkitError, match="missing in row 1"):
        references(frame.assign(choices=frame[list("ABC")].to_numpy().tolist()))


@pytest.mark.parametrize(("names", "options"), [("AB", {}), ("ABCD", {"choices": ["A", "B", "tie"]})])
def test_a_label_beside_the_letters_is_scored(names, options):
    frame = pd.DataFrame({"say": ["A", "tie", "B", "B"], "answer": ["A", "tie", "B", "tie"]})
    result = nbkit.evaluate(echo(), frame.assign(**dict.fromkeys(names, "x")), "{{say}}|{{A}} {{B}}|", **options)
    assert list(result.to_frame().score) == [1, 1, 1, 0]


def test_json_in_a_cell_may_be_the_answer_itself():
    cells = ['["a", "b"]', '{"text": "hi", "lang": "en"}', '{"answer": 1}', '["a", "b"]']
    assert scores([*cells[:2], '{"answer":1}', '["a", "c"]'], cells) == [1, 1, 1, 0]
    said, answers = ['["a"]', cells[0], "[1, 2]"], [cells[0], cells[0], "[1, 2]"]
    assert scores(said, answers, schema={"type": "array"}) == [0, 1, 1]
    assert scores(['"b"'], cells[:1], schema={"type": "string"}) == [1]


def test_an_odd_cell_costs_at_most_its_row():
    class Record(dict):
        __getattr__ = dict.__getitem__

    for cell, score in ((Record(a=1), 1), ("half \ud800", 0)):
        frame = pd.DataFrame({"text": pd.Series(["a", cell], dtype=object), "answer": "ok"}).set_axis([0, 0])
        result = nbkit.evaluate(echo(), frame, "ok|{{text}}|")
        assert list(result.to_frame().score) == [1, score]
        assert f"{(1 + score) / 2:.1%}".encode() in shown(result).encode()


def test_columns_that_only_look_like_options_are_not():
    sums = pd.DataFrame({"a": [1, 2], "b": [1, 5], "sure": 0.9, "say": ["2", "7"], "answer": [2, 7]})
    for template in ("{{say}}||", "{{say}}|{{a}} + {{b}}|"):
        result = nbkit.evaluate(echo(), sums, template)
        assert (result.metric, result.score) == ("exact_match", 1)
    assert nbkit.evaluate(parrot(), sums.assign(Options="fast"), SAY, options=[]).score == 1


def echo():
    """It says what its prompt has before the first bar."""

    def logits(history, _):
        text, _, said = bytes(history).split(b"|", 2)
        row = np.zeros(257)
        row[text[len(said)] if len(said) < len(text) else END] = 9
        return row

    return ScriptedEngine(ByteVocabulary(), logits).llm()


@pytest.mark.parametrize("keys", [list("BADB"), ["Paris", "Rome", "Vitamin C", "Paris"], [1, 0, 3, 1]])
def test_written_answers_may_give_the_letter_or_the_text(keys):
    frame = exam(keys, ["Rome", "Paris", "Oslo", "Vitamin C"]).assign(say=["B. Paris", "rome.", "Vitamin C", "not B"])
    options = {}
    if keys[0] == 1:
        with pytest.raises(NbkitError, match='metric="multiple_choice"'):
            nbkit.evaluate(echo(), frame, "{{say}}|{{choices}}|")
        options = {"metric": "multiple_choice"}
    result = nbkit.evaluate(echo(), frame, "{{say}}|{{choices}}|", **options)
    assert (list(result.to_frame().score), result.unparsed) == ([1, 1, 1, 0], 1)


def test_numbers_without_options_need_their_reading():
    with pytest.raises(NbkitError, match=r"row 1 is 2.*from_0"):
        scores(["B", "B"], ["B", "2"], metric="multiple_choice")
    assert scores(["B", "B"], ["B", "2"], answers_as="from_1") == [1, 1]


@pytest.mark.parametrize(
    "cell",
    [
        ["US", "USA"],
        np.array(["US", "USA"]),
        np.array(["x" * 70, "US", "USA"]),
        '["US", "USA"]',
        ("US", "USA"),
        {"text": np.array(["US", "USA"], object), "answer_start": np.array([3, 9], np.int32)},
        [{"text": "US", "answer_start": 3}, {"text": "USA", "answer_start": 9}],
        {"aliases": ["USA"], "normalized_aliases": ["usa"], "value": "US", "type": "WikipediaEntity"},
        [{"answer": "US", "answer_id": 1}, {"answer": "USA", "answer_id": 2}],
    ],
)
def test_several_references_as_sets_export_them(cell):
    frame = table((0.9, "US", cell), (0.9, "USA", cell), (0.9, "UK", cell), (0.9, "UK", "UK"))
    for each in (frame, through_csv(frame)):
        assert list(nbkit.evaluate(parrot(), each, SAY).to_frame().score) == [1, 1, 0, 1]


def test_a_list_of_numbers_may_be_the_answer():
    with pytest.raises(NbkitError, match='answers_as="text" or answers_as="lists"'):
        scores(["1"], ["[1, 2]"])
    assert scores(["1", "[1, 2]"], ["[1, 2]"] * 2, answers_as="text") == [0, 1]
    assert scores(["1", "[1, 2]"], ["[1 2]"] * 2, answers_as="lists") == [1, 0]


@pytest.mark.parametrize("metric", ["exact_match", "contains", "relaxed_accuracy"])
def test_numbers_match_in_any_spelling(metric):
    answers = ["2.50", "4.0", "1,200", "0.0", "$1,200.50", "-3.0"]
    assert scores(["2.5", "4", "1200", "0", "1200.5", "3"], answers, metric=metric) == [1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("first", "second", "score"),
    [
        ("2.50", 2.5, 1),
        (".5", "0.50", 1),
        ("+5", "5", 1),
        ("1 200", "1,200", 1),
        ("1,20,000", "120000", 1),
        ("0.00001", "1e-05", 1),
        ("025", 25, 1),
        ("50.0 %", "50%", 1),
        ("fifty percent", "50%", 1),
        ("$18.00", 18, 1),
        ("-$5", "$-5.00", 1),
        ("1,200 km", "1200.0 km", 1),
        ("$5", "€5", 0),
        ("-$5", 5, 0),
        ("–5", 5, 0),
        ("100", "1", 0),
        ("2,5", "25", 0),
        ("2,5", "2.5", 0),
        ("0,200", "200", 0),
        ("1.20.0", "1.2.0", 0),
        ("12345678901234567890", "12345678901234567891", 0),
    ],
)
def test_amounts(first, second, score):
    assert (metrics.exact_match(first, second), metrics.exact_match(second, first)) == (score, score)


@pytest.mark.parametrize(
    ("text", "reference", "score"),
    [
        ("It costs $1,200.00 now", 1200, 1),
        ("It costs 18 dollars", "$18", 1),
        ("It costs €18", "$18", 0),
        ("It lost -$5 today", 5, 0),
        ("It is 2.55", "2.50", 0),
        ("Call 02134 now", "02134", 1),
    ],
)
def test_amounts_inside_an_answer(text, reference, score):
    assert metrics.contains(text, reference) == score


def test_a_decimal_comma_is_never_guessed():
    said, answers = ["2.5", "2,5", "1200", "1.2", "1234.5"], ["2,50", "2,50", "1,200", "1,200", "1.234,5"]
    with pytest.raises(NbkitError, match=r"'2,50' in row 0.*decimal_comma"):
        scores(said, answers)
    assert scores(said, answers, answers_as="decimal_comma") == [1, 1, 0, 1, 1]
    assert scores(["2,5", "2.5"], ["2,5", "2,5"], answers_as="text") == [1, 0]


@pytest.mark.parametrize(
    ("said", "answers", "wanted"),
    [
        (["Yes.", "true", "No", "Yes"], [True, True, False, False], [1, 1, 1, 0]),
        (["72", "48"], ["48 + 24 = <<48+24=72>>72\n#### 72", "48 is wrong.\n#### 1,000"], [1, 0]),
        (["0.1", "1969"], np.array([0.1, 1969], np.float32), [1, 1]),
        (["1969-07-20"], [datetime.datetime(1969, 7, 20)], [1]),
        (["a", "b", "c", "d"], ["a", " ", "[]", "#DIV/0!"], [1, math.nan, math.nan, math.nan]),
        (["2", "-1200", "1200", "-5"], ["2", "(1,200)", "($1,200)", "5-"], [1, 1, 0, 1]),
        (["1", "2", "1"], ["(1)", "(2)", "(1, 2)"], [1, 1, 0]),
    ],
)
def test_other_kinds_of_reference(said, answers, wanted):
    assert scores(said, answers) == pytest.approx(wanted, nan_ok=True)


@pytest.mark.parametrize(
    "options", [{"choices": ["good", "bad"]}, {"config": GenerationConfig(choices=["good", "bad"])}]
)
@pytest.mark.parametrize("answers", [["good", "neutral"], ["Good", 0]])
def test_a_reference_that_is_none_of_the_choices_is_refused_before_the_run(answers, options):
    engine = flat()
    with pytest.raises(NbkitError, match="in row 1 is none of the choices"):
        nbkit.evaluate(engine.llm(), pd.DataFrame({"text": "x", "answer": answers}), "{{text}}", **options)
    assert engine.calls == []


def test_letter_choices_are_matched_with_any_key_column():
    assert references(PLAIN, "{{question}} {{choices}}", choices=list("ABCD")) == "BAD"
    assert references(PLAIN, "{{question}} {{choices}}", choices=list("0123")) == "103"
    with pytest.raises(NbkitError, match="'D' in row 2 is none of the choices"):
        references(PLAIN, "{{question}} {{choices}}", choices=["A", "B"])


def test_answers_that_were_cut_off_are_counted_beside_the_score():
    frame = table((0.9, "ab", "ab"), (0.9, "abcdef", "abcdef"), (0.9, "abcdef", None))
    result = nbkit.evaluate(parrot(), frame, SAY, max_tokens=4)
    text = result._repr_mimebundle_()["text/plain"]
    assert (result.score, result.truncated) == (0.5, 1)
    assert "answers cut off 1 of 2, rows left out 1 of 3" in text.partition("\n")[0]
    assert "abcd (cut off)" in shown(result)
    assert "The others alone score 100.0%" in text


@pytest.mark.parametrize("config", [GenerationConfig(max_tokens=8), SamplerConfig(top_k=None, top_p=None)])
def test_a_config_stays_greedy_unless_it_passes_a_temperature(config):
    frame = table(*[(0.02, "abc", "abc")] * 5)
    assert nbkit.evaluate(parrot(), frame, SAY, config=config).score == 1
    drawn = GenerationConfig(max_tokens=8, temperature=0.8, seed=0)
    assert nbkit.evaluate(parrot(), frame, SAY, config=drawn).score == 0


def test_a_result_stored_without_a_reading_still_shows():
    result = nbkit.evaluate(parrot(), table((0.9, "a", "a")), SAY)
    del vars(result)["reading"]
    assert "100.0%" in shown(pickle.loads(pickle.dumps(result)))


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (exam([0]), {"answers_as": "index"}, 'must be "letters" or "from_0"'),
        (exam([0]), {"answers_as": "lists"}, "For a multiple-choice set"),
        (exam(["Paris", "Rome", "B"]), {}, "Most answers of the frame name none"),
        (csv("question,A,B,D,answer\nq,w,x,y,D"), {}, "a letter from A to B"),
        (csv("question;answer\nq;a"), {}, "sep=';'"),
        (exam([0]).assign(choices="x|y"), {}, "Split it first"),
        (exam([0]).assign(choices="[0 1 ... 8 9]"), {}, "must be a list"),
        (exam([0]).rename(columns={"answer": "label"}), {}, "Its columns are question, choices, label"),
        (exam([None]).assign(question=" ", choices=None), {}, "has no rows"),
    ],
)
def test_what_cannot_be_read_is_named(frame, options, message):
    with pytest.raises(NbkitError, match=message):
        references(frame, **options)
