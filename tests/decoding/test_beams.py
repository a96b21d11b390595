"""Beam search finds what transformers' does, in however many slots, and goes with the rest of a request."""

import itertools
import json
import math
import pickle
import random
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import transformers

import nbkit
from nbkit import NbkitError
from nbkit.magics.listing import ready_view
from nbkit.views.scales import SCALES
from nbkit.views.streaming import StreamingView
from tests.support import reference as expected
from tests.support import tiny
from tests.support.agreement import counted
from tests.support.reference import QUESTION, SMOL, beam_search, beams_of, ids_of, logprobs_of
from tests.support.scripted import CHAT, END, ByteVocabulary, PackedEngine, ScriptedEngine, gated, hashing

PROMPT = list(range(260, 280))
ENDS = [2, 9, *range(10, 320, 12)]
"""So many that a random model's answers end at all lengths."""


def assert_same(found, wanted, tolerance=1e-4):
    assert found[0] == wanted[0]
    assert found[1] == pytest.approx(wanted[1], abs=tolerance, rel=1e-5)


def texts(gen):
    return [beam.text for beam in gen.beams]


def chain(table, pieces=(), template=None, **options):
    """An engine whose next token has the probabilities that `table` gives for the last one. `$` is the end."""
    vocabulary = ByteVocabulary([piece.encode() for piece in pieces], template)

    def logits(history, _):
        row = np.full(vocabulary.size, -np.inf)
        for text, probability in table[vocabulary.piece(history[-1]).decode()].items():
            row[END if text == "$" else vocabulary.pieces.index(text.encode())] = math.log(probability)
        return row

    return ScriptedEngine(vocabulary, logits, n_sequences=4, **options)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with nbkit.load(tiny_folder) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def model(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)


def test_a_real_model(reference):
    with nbkit.load(SMOL) as llm:
        gen = llm.generate(f"{QUESTION} Answer in three words.", beams=3, max_tokens=10)
    assert_same(beams_of(gen), beam_search(reference, gen.prompt_ids, 3, 10))


def test_every_setting_is_as_in_transformers(llm, model):
    draw, lengths = random.Random(0).choice, set()
    for penalty, early in itertools.product([-1.0, 0.0, 1.0, 2.0], [False, True, "never"]):
        options = {"length_penalty": penalty, "early_stopping": early, "repetition_penalty": draw([1.0, 1.4])}
        options |= {"beams": draw([2, 3, 5]), "max_tokens": draw([6, 14]), "min_tokens": draw([0, 3])}
        prompt = PROMPT[draw(range(15)) :]
        found = beams_of(llm.generate(prompt, stop=ENDS[2:], **options))
        assert_same(found, beam_search(model, prompt, ends=ENDS, **options))
        lengths |= set(map(len, found[0]))
    assert len(lengths) > 6


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *itertools.product(["transformers", "mlx"], ["llama", "sliding_window", "recurrent"]),
        ("llama_cpp", "llama"),
        ("onnx", "llama"),
    ],
)
def test_each_engine(backend, family, tiny_folder, tmp_path):
    folder = tiny_folder if family == "llama" else tiny.saved_model(family, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with nbkit.load(folder, backend=backend, dtype="float32") as llm:
        calls = counted(llm)
        gen = llm.generate(PROMPT, beams=4, max_tokens=10)
    assert_same(beams_of(gen), beam_search(model, PROMPT, 4, 10), 0.002)
    if backend != "onnx":
        assert (list(map(len, calls)), gen.notes) == ([len(PROMPT), *[4] * 9], ())


def test_each_token_has_the_models_own_numbers(llm, model):
    gen = llm.generate(PROMPT, beams=3, max_tokens=6, repetition_penalty=1.5, presence_penalty=1)
    assert (gen.tokens, gen.config.temperature) == (gen.beams[0].tokens, 0)
    for beam in gen.beams:
        rows = expected.rows(model, PROMPT + ids_of(beam))[len(PROMPT) - 1 : -1]
        own = rows[range(6), ids_of(beam)]
        assert [*logprobs_of(beam), beam.logprob] == pytest.approx([*own.tolist(), own.sum().item()], abs=1e-4)
        assert [token.rank for token in beam.tokens] == (1 + (rows > own[:, None]).sum(1)).tolist()
        assert [token.entropy for token in beam.tokens] == pytest.approx(-(rows * rows.exp()).sum(1), abs=1e-4)
        assert [[each.id for each in token.top] for token in beam.tokens] == rows.topk(5).indices.tolist()


def test_one_beam_is_greedy(llm, model):
    options = {"repetition_penalty": 0.7, "length_penalty": 2, "early_stopping": "never"}
    gen = llm.generate(PROMPT, beams=1, max_tokens=40, stop=ENDS[2:], **options)
    assert beams_of(gen)[0] == [expected.greedy(model, PROMPT, 40, repetition_penalty=0.7, eos_token_id=ENDS)[0]]


def test_accept_rules_tokens_out_and_a_constraint_also_renormalises(llm, model, tiny_tokenizer):
    digits = tiny_tokenizer.convert_tokens_to_ids([f"<0x3{digit}>" for digit in range(10)])
    wanted = beam_search(model, PROMPT, 3, 4, prefix_allowed_tokens_fn=lambda *_: digits)
    assert_same(beams_of(llm.generate(PROMPT, beams=3, max_tokens=4, accept=digits.__contains__)), wanted)
    wanted = beam_search(model, PROMPT, 3, 4, prefix_allowed_tokens_fn=lambda *_: digits, renormalize_logits=True)
    assert_same(beams_of(gen := llm.generate(PROMPT, beams=3, max_tokens=4, regex="[0-9]{4}")), wanted)
    among = expected.rows(model, PROMPT)[-1, digits].log_softmax(0)[digits.index(gen.tokens[0].id)].item()
    assert (gen.tokens[0].constrained_logprob, gen.stop_reason) == (pytest.approx(among, abs=1e-4), "eos")
    assert sorted(texts(llm.generate(PROMPT, beams=8, regex="[123]"))) == ["1", "2", "3"]
    assert isinstance(llm.generate(PROMPT, beams=2, schema={"type": "boolean"}).value, bool)
    with pytest.raises(NbkitError, match="No token is left"):
        llm.generate(PROMPT, beams=2, accept=lambda _: False)


def test_a_constrained_answer_does_not_win_by_its_length_or_by_being_cut_off():
    llm = chain({"?": {"a": 0.9, "b": 0.1}, "a": {"b": 1 - 1e-9, "$": 1e-9}, "b": {"b": 1 - 1e-9, "$": 1e-9}}).llm()
    assert texts(llm.generate("?", beams=2, regex="a|b{20}")) == ["a", "b" * 20]
    gen = llm.generate("?", beams=2, regex="b|ab{20}", max_tokens=9)
    assert [(beam.text, beam.stop_reason) for beam in gen.beams] == [("b", "eos"), ("a" + "b" * 8, "length")]


def test_a_sampled_answer_is_searched_on(llm):
    assert len(llm.branch(llm.generate(PROMPT, min_tokens=3, max_tokens=6, seed=0), 1, "one", beams=2).beams) == 2


def test_a_variant_beside_its_parent(llm):
    steered = llm.with_steering(llm.direction(["one two"], ["the sun"], layer=0), 5)
    alone = [beams_of(each.generate(PROMPT, beams=3, max_tokens=6)) for each in (llm, steered)]
    runs = [each.submit(PROMPT, beams=3, max_tokens=6) for each in (llm, steered)]
    for run, wanted in zip(runs, alone, strict=True):
        assert_same(beams_of(run.result()), wanted)
    best = steered.generate(PROMPT, beams=1, max_tokens=6)
    assert ids_of(best) == ids_of(steered.generate(PROMPT, temperature=0, max_tokens=6)) != alone[0][0][0]


def test_it_finds_what_greedy_decoding_misses_and_stops_each_beam_by_its_own_text():
    table = {"?": {"a": 0.6, "b": 0.4}, "a": {"c": 0.4, "d": 0.35, "$": 0.25}, "b": {"d": 1}}
    llm = chain(table | {"c": {"$": 1}, "d": {"$": 1}}).llm()
    gen = llm.generate("?", beams=3, length_penalty=0)
    assert (llm.generate("?", temperature=0).text, texts(gen)) == ("ac", ["bd", "ac", "ad"])
    assert gen.beams.to_frame()["logprob"].tolist() == pytest.approx(np.log([0.4, 0.24, 0.21]), abs=1e-6)
    stopped = llm.generate("?", beams=3, length_penalty=0, stop="bd")
    assert [(beam.text, beam.stop_reason) for beam in stopped.beams][:2] == [("", "stop_sequence"), ("ac", "eos")]
    assert (stopped.text, stopped.stop_reason, stopped.end_token) == ("", "stop_sequence", None)
    branch = llm.branch(gen, 0, "a")
    assert (texts(branch), branch.tokens[0].forced) == (["ac", "ad", "a"], True)
    assert llm.branch(gen, 1, "d", beams=None, temperature=1).beams is None


def test_each_beam_has_its_own_thought_and_then_the_constraint():
    table = {">": {"x": 0.7, "</think>": 0.3}, "x": {"</think>": 1}, "</think>": {"a": 0.9, "1": 0.1}}
    engine = chain(table | {"a": {"$": 1}, "1": {"$": 1}}, ["</think>"], CHAT + "<think>")
    engine.logits = lambda history, _, own=engine.logits: own([each for each in history if each != ord("\n")], 0)
    free = engine.llm().generate("?", beams=2, length_penalty=0)
    assert (free.thinking, [beam.answer for beam in free.beams]) == ("x", ["a", "a"])
    held = engine.llm().generate("?", beams=2, length_penalty=0, regex="[0-9]", think=True)
    assert [(beam.text.split("<")[0], beam.answer) for beam in held.beams] == [("x", "1"), ("", "1")]


SEARCH = {"beams": 4, "max_tokens": 25, "stop": "q", "length_penalty": 1.5}


@pytest.fixture(scope="module")
def wanted():
    llm = hashing(n_sequences=4).llm()
    return {prompt: beams_of(llm.generate(prompt, **SEARCH)) for prompt in ("a" * 70, "bb", "ccc")}


@pytest.mark.parametrize("slots", [1, 3, 9])
@pytest.mark.parametrize("lacks", [None, "copy", "rewind"])
def test_the_slots_and_the_other_requests_make_no_difference(wanted, slots, lacks):
    engine = hashing(n_sequences=slots)
    if lacks == "copy":
        engine.copy = lambda *_: False
    if lacks == "rewind":
        engine.rewind = lambda number, _, own=engine.rewind: own(number, 0)
    gate, llm = gated(engine), engine.llm()
    plain = llm.submit("d" * 200, temperature=0, max_tokens=9)
    runs = {prompt: llm.submit(prompt, **SEARCH) for prompt in wanted}
    gate.set()
    for prompt, run in runs.items():
        assert beams_of(run.result()) == wanted[prompt]
        advised = any("n_seq_max=4" in note for note in run.result().notes)
        assert advised == (slots == 3 or (slots, lacks) == (1, "rewind"))
    assert plain.result().text == hashing().llm().generate("d" * 200, temperature=0, max_tokens=9).text
    assert slots < 9 or lacks or max(map(len, engine.calls)) == 9


def test_a_search_that_is_preempted_goes_on():
    alone = hashing(n_sequences=4).llm().generate("b", beams=4, max_tokens=60)
    gate = gated(engine := hashing(n_sequences=8, n_ctx=100, pool=300))
    llm = engine.llm()
    runs = [llm.submit(prompt, beams=4, max_tokens=60) for prompt in "ab"]
    gate.set()
    assert beams_of(runs[1].result()) == beams_of(alone)
    assert sum(len(feeds[0].tokens) > 20 for feeds in engine.calls) == 4


@pytest.mark.parametrize("pool", [150, 100])
def test_in_one_buffer_shared_tokens_count_once_and_the_rest_must_fit(pool):
    engine = hashing(n_sequences=4, n_ctx=100, pool=pool)
    engine.buffer_of, feed, sizes = PackedEngine.buffer_of.__get__(engine), engine.feed, []

    def measured(feeds):
        rows = feed(feeds)
        sizes.append(len({tuple(each[: at + 1]) for each in engine.histories.values() for at in range(len(each))}))
        return rows

    engine.feed = measured
    gen = engine.llm().generate("a" * 40, beams=4, raw=True)
    assert beams_of(gen) == beams_of(hashing(n_sequences=4, n_ctx=100).llm().generate("a" * 40, beams=4))
    assert (gen.stop_reason, max(sizes) <= pool, bool(gen.notes)) == ("context", True, pool == 100)


@pytest.mark.parametrize("ending", ["user", "error"])
def test_an_interrupt_or_a_failure_keeps_the_best_so_far(ending):
    gate = gated(engine := hashing(n_sequences=4))
    llm, logits = engine.llm(), engine.logits

    def ended(history, count):
        if len(history) == 10:
            return stream.close() or logits(history, count) if ending == "user" else 1 / 0
        return logits(history, count)

    engine.logits, stream = ended, llm.stream("a", **SEARCH)
    gate.set()
    assert stream._job.wait(60)
    gen, short = llm.last, hashing(n_sequences=4).llm().generate("a", **SEARCH | {"max_tokens": 9})
    assert (beams_of(gen), gen.text, gen.stop_reason) == (beams_of(short), short.text, ending)


def test_a_stream_gives_tokens_once_they_are_settled():
    engine, frames = hashing(n_sequences=4), []
    gate, llm, logits = gated(engine), engine.llm(), engine.logits
    engine.logits = lambda *arguments: frames.append(stream._job.leading()) or logits(*arguments)
    stream = llm.stream("a", beams=3, max_tokens=40)
    gate.set()
    streamed = list(stream)
    assert streamed == stream.result().tokens
    assert all(settled == streamed[: len(settled)] for settled, _ in frames)
    settled, tentative = frames[-1]
    assert (len(settled) > 10, len(settled) + len(tentative)) == (True, 39)
    view = StreamingView(llm.info, SCALES["probability"]).of(settled, "searching", tentative)
    assert f">{''.join(token.text for token in tentative)}</span>" in view.html


def test_tables_and_pickles(wanted):
    llm, frame = hashing(n_sequences=8).llm(), pd.DataFrame({"text": list(wanted)})
    answers = [llm.generate(prompt, **SEARCH) for prompt in wanted]
    best = [each.text for each in answers]
    assert llm.map(frame, "{{text}}", **SEARCH)["output"].tolist() == best
    graded = nbkit.evaluate(llm, frame.assign(answer=best), "{{text}}", metric="exact_match", **SEARCH)
    assert (graded.score, graded.config.beams) == (1, 4)
    assert pickle.loads(pickle.dumps(answers[0])).beams == answers[0].beams


def test_the_views_show_each_answer_from_where_it_differs():
    table = {"?": {"<b>": 1}, "<b>": {"x": 0.6, "y": 0.4}, "x": {"$": 1}, "y": {"y": 1}}
    gen = chain(table, ["<b>"]).llm().generate("?", beams=2, max_tokens=200, length_penalty=0)
    assert re.search(
        r"-0\.511  -0\.511   <b>x\n2  -0\.916  -0\.916   <b>y{80}  \(and 119 more tokens, cut off\)", str(gen.beams)
    )
    for result in (gen, gen.beams):
        bundle = result._repr_mimebundle_()
        assert ("&lt;b&gt;" in bundle["text/html"], "2 beams" in bundle["text/plain"]) == (True, True)
        assert "-0.916" in bundle["text/html"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 65}, "from 1 to 64"),
        ({"length_penalty": 2}, "Add beams"),
        ({"beams": 2, "early_stopping": "soon"}, "True, False or 'never'"),
        ({"beams": 2, "temperature": 0.8}, "beams and temperature do not go together"),
        ({"beams": 2, "top_k": 5}, "beams and top_k do not go together"),
        ({"beams": 2, "choices": ["a", "b"]}, "nothing to search"),
        ({"beams": 2, "draft": True}, "Leave out draft or beams"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(NbkitError, match=message):
        hashing().llm().generate("a", **options)


def test_samples_and_caches_that_would_not_fit_are_refused():
    engine = hashing(n_sequences=4, n_ctx=100, pool=100)
    engine.growth_bytes = 10**15
    llm = engine.llm()
    with pytest.raises(NbkitError, match="nothing to sample"):
        llm.sample("a", n=2, beams=2)
    with pytest.raises(NbkitError, match=r"4 beams of up to 31 tokens need .* Use fewer beams"):
        llm.generate("a", beams=4, max_tokens=30)
    assert len(llm.generate("a", beams=4, max_tokens=20).beams) == 4


def test_an_onnx_models_own_search_is_recommended_and_finds_what_its_runtime_does(tiny_folder, tmp_path):
    import onnxruntime_genai as og

    shutil.copytree(nbkit.convert(tiny_folder, "onnx", "f32"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((path := tmp_path / "genai_config.json").read_text())
    settings["search"] |= {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.5, "max_length": 28}
    settings["search"]["past_present_share_buffer"] = False
    path.write_text(json.dumps(settings))
    generator = og.Generator(theirs := og.Model(str(tmp_path)), og.GeneratorParams(theirs))
    generator.append_tokens(np.array(PROMPT, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    with nbkit.load(tmp_path) as llm:
        assert "recommend: --beams 3 --length-penalty 0.5 --early-stopping" in ready_view(llm, None).text
        gen = llm.generate(PROMPT, config=llm.recommended, max_tokens=8)
        assert llm.generate(PROMPT, max_tokens=1).beams is None
    assert beams_of(gen)[0] == [generator.get_sequence(at)[len(PROMPT) :].tolist() for at in range(3)]


def test_a_long_start_is_shown_by_the_number_of_the_answer_that_has_it():
    beams = hashing(n_sequences=4).llm().generate("a", beams=2, max_tokens=60).beams
    fork = next(at for at, (one, other) in enumerate(zip(*(each.text for each in beams), strict=True)) if one != other)
    assert f"as 1 …{beams[1].text[fork - 4 :]}" in str(beams)
