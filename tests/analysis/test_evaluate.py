"""`evaluate`. Intervals are SciPy's, calibration is worked out by hand, and likelihoods are transformers' own."""

import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import transformers
from PIL import Image

import nbkit
from nbkit import Evaluation, NbkitError
from nbkit.core import progress
from nbkit.core.errors import InputError
from nbkit.models.mapping.checkpoint import Checkpoint
from nbkit.results.intervals import interval
from nbkit.views.markup import PLOTLY
from tests.support import reference as expected
from tests.support.hostile import HOSTILE
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.scripted import END, ByteVocabulary, ScriptedEngine
from tests.views.test_views import Page

MMLU = pd.DataFrame(
    {
        "question": ["What is the capital of France?", "How many legs has a spider?", "Which is a mammal?"],
        "subject": ["world_geography", "biology", "biology"],
        "choices": [["Rome", "Paris", "Oslo", "Bern"], ["8", "6", "4", "2"], ["trout", "frog", "crow", "whale"]],
        "answer": [1, 0, 3],
    }
)
PLAIN = MMLU.drop(columns="subject")
LISTED = [
    "What is the capital of France?\nA. Rome\nB. Paris\nC. Oslo\nD. Bern\nAnswer:",
    "How many legs has a spider?\nA. 8\nB. 6\nC. 4\nD. 2\nAnswer:",
    "Which is a mammal?\nA. trout\nB. frog\nC. crow\nD. whale\nAnswer:",
]
HEADING = "The following are multiple choice questions (with answers) about {}.\n\n"
PROBS = ["p_A", "p_B", "p_C", "p_D"]
SAY = "{{sure}}|{{say}}|"


def parrot(**options):
    """To `0.9|text|` it says `text`, each byte with probability 0.9. It fails at a `!`."""

    def logits(history, _):
        sure, text, said = bytes(history).split(b"|", 2)
        if text == b"!":
            raise MemoryError("full")
        row = np.full(257, math.log((1 - float(sure)) / 256))
        row[text[len(said)] if len(said) < len(text) else END] = math.log(float(sure))
        return row

    return ScriptedEngine(ByteVocabulary(), logits, **options).llm()


def table(*rows, index=None):
    return pd.DataFrame(rows, columns=["sure", "say", "answer"], index=index)


def flat(**options):
    """Every byte is as likely as any other."""
    return ScriptedEngine(ByteVocabulary(), lambda *_: np.zeros(257), **options)


def prompts_read(frame, **options):
    """Each prompt that was scored, in order."""
    seen = []

    def logits(history, _):
        if bytes(history).endswith(b"Answer:"):
            seen.append(bytes(history).decode())
        return np.zeros(257)

    result = nbkit.evaluate(ScriptedEngine(ByteVocabulary(), logits).llm(), frame, "{{question}}", **options)
    return list(dict.fromkeys(seen)), result


def letter_probs(model, tokenizer, prompt, lead=" ", **options):
    start = len(tokenizer.encode(prompt, **options))
    wholes = [tokenizer.encode(prompt + lead + letter, **options) for letter in "ABCD"]
    if all(len(ids) == start + 1 for ids in wholes):
        return scipy.special.softmax(expected.rows(model, wholes[0][:-1])[-1, [ids[-1] for ids in wholes]].numpy())
    return scipy.special.softmax([sum(expected.logprobs(model, ids)[start - 1 :]) for ids in wholes])


def shown(result):
    return Page(result._repr_mimebundle_()["text/html"]).text


@pytest.fixture(scope="module")
def smol(reference, tokenizer):
    with nbkit.load(reference, tokenizer=tokenizer) as llm:
        yield llm


@pytest.mark.parametrize(("right", "total"), [(0, 1), (1, 1), (0, 10), (7, 10), (10, 10), (3512, 14042)])
def test_right_or_wrong_gets_wilson_s_interval(right, total):
    wanted = scipy.stats.binomtest(right, total).proportion_ci(method="wilson")
    assert interval((np.arange(total) < right) * 1.0) == (pytest.approx(tuple(wanted), abs=1e-12), "Wilson")


def test_partial_scores_are_resampled():
    scores = np.random.default_rng(1).beta(4, 1, 200)
    wanted = scipy.stats.bootstrap([scores], np.mean, method="percentile", rng=2).confidence_interval
    assert interval(scores) == (pytest.approx(tuple(wanted), abs=0.002), "bootstrap")
    assert interval(scores) == interval(scores[::-1])
    for few_or_equal in (scores[:3], np.full(50, 0.9)):
        (low, high), _ = interval(few_or_equal)
        assert low + 0.05 < few_or_equal.mean() < high


def test_a_real_model_s_answers_are_greedy_and_scored(smol, reference, tokenizer):
    frame = pd.DataFrame({"land": ["France", "Italy"], "city": ["Paris", "Oslo"]})
    options = {"answers": "city", "metric": "contains", "max_tokens": 8}
    result = nbkit.evaluate(smol, frame, "What is the capital of {{land}}?", **options)
    chat = [{"role": "user", "content": "What is the capital of Italy?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    said = tokenizer.decode(expected.greedy(reference, ids, 8)[0], skip_special_tokens=True)
    assert (result.score, list(result.to_frame().score), list(result.mistakes().output)) == (0.5, [1, 0], [said])


def test_a_real_model_s_letters_have_transformers_own_likelihoods(smol, reference, tokenizer):
    result = nbkit.evaluate(smol, MMLU[:2], "{{question}}", examples=MMLU[2:], shots=1)
    prompts = [
        HEADING.format("world geography") + LISTED[0],
        HEADING.format("biology") + f"{LISTED[2]} D\n\n{LISTED[1]}",
    ]
    wanted = np.array([letter_probs(reference, tokenizer, prompt) for prompt in prompts])
    rows = result.to_frame()
    assert rows[PROBS].to_numpy() == pytest.approx(wanted, abs=1e-4)
    assert list(rows.output) == ["ABCD"[at] for at in wanted.argmax(1)]
    assert (list(rows.confidence), result.score) == (
        pytest.approx(wanted.max(1), abs=1e-4),
        (wanted.argmax(1) == [1, 0]).mean(),
    )


def test_letters_can_be_weighed_in_the_chat_template(smol, reference, tokenizer):
    rows = nbkit.evaluate(smol, PLAIN[:1], "{{question}}", answers_as="from_0", system="Give a letter.").to_frame()
    chat = [{"role": "system", "content": "Give a letter."}, {"role": "user", "content": LISTED[0]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert list(rows[PROBS].iloc[0]) == pytest.approx(letter_probs(reference, tokenizer, prompt, ""), abs=1e-4)


@pytest.mark.parametrize(
    ("opening", "answer", "read"),
    [("Bot:", "Bot: ", "Bot: "), ("Bot: ", "Bot: ", "Bot: "), ("Bot:", "Bot:", "Bot:"), ("Bot", "Bot\n", "Bot\n")],
)
def test_a_letter_stands_where_the_template_writes_an_answer(opening, answer, read):
    def logits(history, _):
        return np.eye(257)[ord("B")] * 9 * bytes(history).endswith(read.encode())

    turns = "{% for m in messages %}{{ 'ANSWER' if m.role == 'assistant' }}{{ m.content }}|{% endfor %}"
    template = turns.replace("ANSWER", answer) + f"{{{{ '{opening}' if add_generation_prompt }}}}"
    llm = ScriptedEngine(ByteVocabulary(chat_template=template), logits).llm()
    assert nbkit.evaluate(llm, PLAIN, "{{question}}", raw=False).to_frame().p_B.min() > 0.99


@pytest.mark.parametrize("backend", ["transformers", pytest.param("llama_cpp", marks=pytest.mark.heavy)])
def test_letters_of_several_tokens_are_scored_whole(backend, tiny_folder, tiny_tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    with nbkit.load(tiny_folder, backend=backend, quant="f32") as llm:
        rows = nbkit.evaluate(llm, PLAIN, "{{question}}").to_frame()
    wanted = np.array([letter_probs(model, tiny_tokenizer, prompt) for prompt in LISTED])
    assert rows[PROBS].to_numpy() == pytest.approx(wanted, abs=5e-3)


def test_a_server_that_scores_agrees(llama_server, reference, tokenizer):
    with nbkit.load(llama_server) as llm:
        rows = nbkit.evaluate(llm, PLAIN[:1], "{{question}}", answers_as="from_0").to_frame()
    assert list(rows[PROBS].iloc[0]) == pytest.approx(letter_probs(reference, tokenizer, LISTED[0]), abs=0.04)


def test_a_server_without_logprobs_is_scored_but_not_calibrated():
    with Scripted([chunk("B", "stop"), "data: [DONE]"]).serving() as url, nbkit.load(url) as llm:
        with pytest.raises(NbkitError, match="put the options in the template"):
            nbkit.evaluate(llm, MMLU, "{{question}}")
        result = nbkit.evaluate(
            llm, MMLU[:1], "{{question}} {{choices}}", answers_as="from_0", metric="multiple_choice"
        )
    assert (result.score, result.calibration_error) == (1, None)
    assert "no calibration" in result.plot()._repr_mimebundle_()["text/plain"]
    assert "Calibration" not in shown(result)


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (PLAIN.assign(answer=["B", "(a)", "D."]), {}),
        (PLAIN.assign(answer=["Paris", "8", "whale"]), {}),
        (PLAIN.assign(answer=["1", "0", "3"]), {}),
        (PLAIN.assign(answer=[1.0, 0.0, 3.0], choices=PLAIN.choices.map(np.array)), {}),
        (PLAIN.assign(choices=PLAIN.choices.map(str)), {"metric": "multiple_choice", "temperature": 0}),
        (PLAIN.rename(columns={"choices": "endings", "answer": "label"}), {"options": "endings", "answers": "label"}),
        (PLAIN.drop(columns="choices").join(pd.DataFrame(list(PLAIN.choices), columns=list("ABCD"))), {}),
    ],
)
def test_the_forms_that_sets_come_in(frame, options):
    prompts, result = prompts_read(frame, **options)
    assert (prompts, list(result.to_frame().references)) == (LISTED, [["B"], ["A"], ["D"]])


def test_examples_are_of_the_subject_and_never_the_question_itself():
    prompts, result = prompts_read(MMLU, shots=2)
    assert prompts == [
        HEADING.format("world geography") + LISTED[0],
        HEADING.format("biology") + f"{LISTED[2]} D\n\n{LISTED[1]}",
        HEADING.format("biology") + f"{LISTED[1]} A\n\n{LISTED[2]}",
    ]
    assert result.notes == ("Some rows have 0 of the 2 examples asked for.",)
    assert prompts_read(PLAIN[2:], examples=PLAIN)[0] == [f"{LISTED[0]} B\n\n{LISTED[1]} A\n\n{LISTED[2]}"]


def test_a_bad_question_spoils_only_its_row():
    choices = [["x", "y"], ["x", None, "y"], "x or y", list("xyz"), list("xyz"), ["x", "y" * 99], ["x", "y", None]]
    frame = pd.DataFrame({"question": ["q", "q", "q", "q", None, "q", "q"], "choices": choices})
    result = nbkit.evaluate(flat(n_ctx=64).llm(), frame.assign(answer=[0, 0, 0, 7, 0, 0, 1]), "{{question}}")
    rows = result.to_frame()
    assert list(rows.score) == pytest.approx([1, math.nan, math.nan, math.nan, 0, 0, 0], nan_ok=True)
    causes = ["option is missing", "list of 2 to 26", "index from 0 to 2", "question is missing", "holds 64"]
    assert [cause in error for cause, error in zip(causes, rows.error[1:6], strict=True)] == [True] * 5
    assert (rows.p_B[6], math.isnan(rows.p_C[6]), result.errors) == (pytest.approx(0.5), True, 5)
    assert "The rows have from 2 to 3 options." in result.notes


def test_a_checkpoint_spares_the_questions_that_were_scored(tmp_path):
    engine = ScriptedEngine(ByteVocabulary(), lambda history, _: np.random.default_rng(history).normal(size=257))
    with engine.llm() as llm:
        first = nbkit.evaluate(llm, PLAIN, "{{question}}", checkpoint=tmp_path / "rows.jsonl")
        calls = len(engine.calls)
        again = nbkit.evaluate(llm, PLAIN, "{{question}}", checkpoint=tmp_path / "rows.jsonl")
    assert len(engine.calls) == calls
    pd.testing.assert_frame_equal(first.to_frame(), again.to_frame())


@pytest.mark.parametrize(
    ("metric", "say", "answer", "score"),
    [
        ("exact_match", "The two.", 2, 1),
        ("contains", "I do not know", "no", 0),
        ("vqa_accuracy", "cat", ["cat"] * 2 + ["dog"] * 8, 0.6),
        ("anls", "lisben", np.array(["Lisbon", "Porto"]), 5 / 6),
        ("relaxed_accuracy", "105", 100.0, 1),
        ("multiple_choice", "I think the answer is B", "(B)", 1),
        (lambda said, references: said in references, "7", 7, 1),
        (lambda said, references: json.loads(said) == references[0], '{"a": 1}', {"a": 1}, 1),
    ],
)
def test_each_metric_and_any_function(metric, say, answer, score):
    assert nbkit.evaluate(parrot(), table((0.9, say, answer)), SAY, metric=metric).score == pytest.approx(score)


def test_unparsed_answers_score_0_and_are_counted():
    frame = table((0.9, "Cannot tell", "C"), (0.9, "B", "C"), (0.9, "C.", "C"), (0.9, "!", "C"))
    result = nbkit.evaluate(parrot(), frame, SAY, metric="multiple_choice")
    assert (result.score, result.unparsed, result.errors) == (0.25, 1, 1)
    assert "1 answer named no option" in shown(result)
    assert nbkit.evaluate(parrot(), frame, SAY).unparsed is None


def test_confident_mistakes_come_first_and_calibration_is_by_bin():
    rows = [
        (0.95, "r1", "r1"),
        (0.35, "w1", "x"),
        (0.99, "w2", "x"),
        (0.5, "!", "x"),
        (0.31, "r2", "r2"),
        (0.91, "w3", "x"),
    ]
    result = nbkit.evaluate(parrot(), table(*rows, index=list("aabbcc")), SAY)
    assert (list(result.to_frame().index), list(result.to_frame().say)) == (list("aabbcc"), [row[1] for row in rows])
    assert list(result.mistakes().output) == ["w2", "w3", "w1"]
    places = [shown(result).index(text) for text in ("✗ w2", "✗ w3", "✗ w1", "full", "✓ r2", "✓ r1")]
    assert places == sorted(places)
    bins = result.calibration().dropna()
    assert bins.to_numpy() == pytest.approx(np.array([[0.3, 0.4, 2, 0.33, 0.5], [0.9, 1, 3, 0.95, 1 / 3]]), abs=1e-5)
    assert result.calibration_error == pytest.approx((2 * 0.17 + 3 * (0.95 - 1 / 3)) / 5, abs=1e-5)
    points = result.plot().data[1]
    assert (points.x, points.y) == (pytest.approx((0.33, 0.95), abs=1e-5), pytest.approx((0.5, 1 / 3)))


def test_under_choices_the_confidence_is_the_choice_s_probability():
    result = nbkit.evaluate(flat().llm(), table((0.5, "x", "a")), SAY, choices=["a", "b"])
    assert (result.to_frame().confidence[0], result.score) == (pytest.approx(0.5), 1)


def test_failed_rows_score_0_and_unscorable_ones_are_left_out():
    frame = table((0.9, "a", "a"), (0.9, "!", "a"), (0.9, None, "a"), (0.9, "a", None), (0.9, "long", "['long']"))
    result = nbkit.evaluate(parrot(), frame, SAY, max_tokens=3)
    assert list(result.to_frame().score) == pytest.approx([1, 0, 0, math.nan, 0], nan_ok=True)
    assert (result.score, result.scored_rows, result.total_rows, result.errors) == (0.25, 4, 5, 3)
    assert result.interval == pytest.approx(tuple(scipy.stats.binomtest(1, 4).proportion_ci(method="wilson")))
    for words in ("2 rows failed and scored 0", "alone score 50.0%", "Left out 1 row", "out of tokens", "as lists"):
        assert words in shown(result)


def test_a_metric_that_fails_loses_no_answer():
    frame = table((0.9, "1", 1), (0.9, "one", 1), (0.9, "2", 1))
    result = nbkit.evaluate(parrot(), frame, SAY, metric=lambda said, _: int(said))
    rows = result.to_frame()
    assert (result.score, "ValueError" in rows.error[1], "from 0 to 1, not 2" in rows.error[2]) == (1, True, True)
    with pytest.raises(NbkitError, match=r"Every row failed.*TypeError"):
        nbkit.evaluate(parrot(), frame, SAY, metric=lambda said: 1)
    assert list(Evaluation.last.to_frame().output) == ["1", "one", "2"]


@pytest.mark.parametrize("weighed", [False, True])
def test_an_interrupt_keeps_the_finished_rows(weighed):
    def interrupt(state):
        if state.done and state.done >= 3:
            raise KeyboardInterrupt

    frame = table(*[(0.9, "a", "a")] * 400)
    llm = flat(delay=0.002).llm() if weighed else parrot(delay=0.002)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        nbkit.evaluate(llm, frame.assign(choices=[["x", "y"]] * 400) if weighed else frame, SAY)
    kept = Evaluation.last
    assert (kept.stop_reason, kept.score, kept.errors, kept.total_rows) == ("user", 1, 0, 400)
    assert 3 <= kept.scored_rows < 400
    assert "Interrupted" in shown(kept)


def test_pictures_get_thumbnails_and_an_unreadable_one_an_error(tmp_path):
    Image.new("RGB", (600, 300), "red").save(tmp_path / "red.png")
    (tmp_path / "bad.png").write_text("no picture")
    frame = pd.DataFrame({"file": [str(tmp_path / name) for name in ("red.png", "bad.png")], "answer": "blue"})
    with Scripted([chunk("red", "stop"), "data: [DONE]"]).serving() as url, nbkit.load(url) as llm:
        result = nbkit.evaluate(llm, frame, "Which colour?", images="file")
    (tmp_path / "red.png").unlink()
    html = pickle.loads(pickle.dumps(result))._repr_mimebundle_()["text/html"]
    assert (html.count("<img src='data:image/"), "width='80' height='40'" in html) == (1, True)
    assert (result.score, result.errors, "bad.png" in html) == (0, 1, True)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (PLAIN.to_dict(), {}, "must be a pandas DataFrame"),
        (PLAIN[:0], {}, "has no rows"),
        (PLAIN, {"answers": "answers"}, "Did you mean answer"),
        (PLAIN, {"answers": PLAIN.answer}, "called this Series"),
        (PLAIN, {"metric": "exact"}, "no metric called exact"),
        (PLAIN, {"options": "choice"}, "Did you mean choices"),
        (PLAIN, {"options": "choices", "metric": "anls"}, "options is for multiple-choice"),
        (PLAIN, {"choices": "choices"}, "with options="),
        (PLAIN, {"max_tokens": 5}, "takes no max_tokens"),
        (PLAIN, {"shots": -1}, "shots must be"),
        (PLAIN, {"examples": PLAIN.drop(columns="answer")}, "examples must have one column called answer"),
        (PLAIN, {"examples": PLAIN.assign(answer="Z")}, "None of the examples"),
        (PLAIN.assign(answer=[2, 1, 3]), {}, "more than one way"),
        (PLAIN.assign(answer=None), {}, "No row can be scored"),
        (PLAIN.drop(columns="question"), {}, "names no column"),
        (PLAIN.drop(columns="choices"), {"shots": 2}, "scored by log-likelihood"),
        (PLAIN.drop(columns="choices"), {"metric": "multiple_choice"}, "an option letter"),
        (PLAIN.drop(columns="choices"), {"max_token": 2}, "Did you mean max_tokens"),
    ],
)
def test_bad_input_is_named_before_the_model_runs(frame, options, message):
    engine, earlier = flat(), Evaluation.last
    with pytest.raises(NbkitError, match=message):
        nbkit.evaluate(engine.llm(), frame, "{{question}}", **options)
    assert (engine.calls, Evaluation.last) == ([], earlier)


def test_text_stays_text_in_every_view():
    def metric(said, _):
        if said != "a":
            raise ValueError(said)
        return 1

    metric.__name__ = "".join(HOSTILE)
    llm = parrot(name="".join(HOSTILE).replace("/", "") + ".gguf")
    frame = table(*[(0.9, text, text + "x") for text in HOSTILE], index=HOSTILE)
    options = pd.DataFrame({"question": HOSTILE, "choices": [[text, text * 2] for text in HOSTILE], "answer": "B"})
    results = [
        nbkit.evaluate(llm, frame, SAY),
        nbkit.evaluate(llm, pd.concat([frame, table((0.9, "a", "a"))]), SAY, metric=metric),
        nbkit.evaluate(flat().llm(), options, "{{question}}"),
    ]
    for result in results:
        for bundle in (result._repr_mimebundle_(), result.plot()._repr_mimebundle_()):
            page = Page(bundle["text/html"])
            assert page.tags <= {
                "div",
                "pre",
                "span",
                "b",
                "i",
                "details",
                "summary",
                "table",
                "tr",
                "td",
                "blockquote",
            }
            assert page.attributes <= {"class", "style", "title"}
            assert not set("\x1b\u202e") & set(page.text + bundle["text/plain"])
        assert all(text in shown(result) for text in HOSTILE if text.isprintable())
        json.dumps(bundle[PLOTLY], allow_nan=False)


def test_a_checkpoint_that_cannot_be_written_stops_scoring_by_likelihood(tmp_path, monkeypatch):
    def full_disk(*_):
        raise InputError("Cannot write the checkpoint")

    monkeypatch.setattr(Checkpoint, "add", full_disk)
    with pytest.raises(NbkitError, match="Cannot write the checkpoint"):
        nbkit.evaluate(flat().llm(), PLAIN, "{{question}}", checkpoint=tmp_path / "rows")
    assert Evaluation.last.scored_rows >= 1
