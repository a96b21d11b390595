"""`as_lm_eval`, against the harness's own transformers model."""

import copy
import random
import subprocess
import sys

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import nbkit
from nbkit import NbkitError
from nbkit.core import progress
from tests.support import adapters, lm_tasks, real_servers, thinker, tiny
from tests.support.reference import SMOL
from tests.support.scripted import hashing, saying

pytestmark = pytest.mark.extras

PREFILLED = {**lm_tasks.TASKS["answers"], "doc_to_text": "question", "gen_prefix": "It is"}
LONG = "the sun set, and two bees see a thread. " * 9
PAIRS = [
    *[("", text) for text in ("one two", " sun", "<s>the sun", "<|im_start|>user")],
    *[("the sun", text) for text in (" set", " set a thread", " see", "set a thread", " 狐 🦊")],
    *[(context, "bee") for context in ("one ", "one  \n", "<s>one two ", "one</s> ")],
    ("the", " sun set a"),  # needs logits inside another's context
    ("the sun", " set"),
    (LONG, " one"),
    (LONG, " two bees"),
]


def asked(model, kind, arguments):
    return getattr(model, kind)([Instance(kind, {}, each, index) for index, each in enumerate(arguments)])


def flat(results):
    """Each answer and logprob that the model gave, in the harness's order."""
    answers = [each[0] for samples in results["samples"].values() for sample in samples for each in sample["resps"]]
    return [part for each in answers for part in (each if isinstance(each, tuple) else [each])]


def assert_same_run(ours, theirs, tolerance=1e-3):
    for task, samples in theirs["samples"].items():
        assert [each["arguments"] for each in ours["samples"][task]] == [each["arguments"] for each in samples]
        scores = {name: value for name, value in theirs["results"][task].items() if isinstance(value, float)}
        assert {name: ours["results"][task][name] for name in scores} == pytest.approx(scores, rel=1e-3) != {}
    assert flat(ours) == pytest.approx(flat(theirs), abs=tolerance)


def assert_same_pairs(ours, theirs, pairs=PAIRS, tolerance=1e-3):
    got, expected = (asked(model, "loglikelihood", pairs) for model in (ours, theirs))
    assert [logprob for logprob, _ in got] == pytest.approx([logprob for logprob, _ in expected], abs=tolerance)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    return expected


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return lm_tasks.written(tmp_path_factory.mktemp("tasks"), 3, prefilled=PREFILLED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer adds BOS and a space. It writes no broken UTF-8, which decoders replace in different ways."""
    folder = tiny.saved_model("llama", tmp_path_factory.mktemp("lm-eval"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[3 + 0x80 : 3 + 0x100] = 0
    model.generation_config.update(eos_token_id=2, repetition_penalty=1.3)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with nbkit.load(folder, backend="transformers", n_batch=4) as loaded:
        yield loaded


def own(source, **options):
    """Its logits cache takes the wrong row for two requests that read the same tokens but split them differently."""
    return HFLM(str(source), device="cpu", dtype="float32", logits_cache=False, **options)


@pytest.mark.parametrize("chat", [False, True])
def test_a_real_model_gives_the_harnesss_own_scores(reference, tokenizer, tasks, chat):
    names, options = ["endings", "answers"], {"num_fewshot": 1} if chat else {}
    theirs = HFLM(reference, tokenizer=copy.deepcopy(tokenizer), max_length=128, batch_size=8, logits_cache=False)
    with nbkit.load(reference, tokenizer=tokenizer, n_ctx=128) as llm:
        models = nbkit.as_lm_eval(llm), theirs
        runs = [lm_tasks.evaluated(each, tasks, names, apply_chat_template=chat, limit=2, **options) for each in models]
        assert_same_run(*runs)
        if not chat:
            assert runs[0]["results"]["answers"]["exact_match,trimmed"] > 0
            scores = assert_same_pairs(*models, [*PAIRS[:-2], ("One, two, three,", " four, five")])
            assert {greedy for _, greedy in scores} == {False, True}


@pytest.mark.parametrize(("backend", "quant"), [("transformers", None), ("llama_cpp", "f32"), ("mlx", None)])
def test_each_engine_with_a_start_token_and_a_short_context(folder, tasks, backend, quant, caplog):
    theirs = own(folder, max_length=96)
    with nbkit.load(folder, backend=backend, quant=quant, n_ctx=96) as llm:
        ours = nbkit.as_lm_eval(llm)
        tolerance = 0.02 if backend == "llama_cpp" else 1e-3
        assert_same_pairs(ours, theirs, PAIRS, tolerance)
        assert "2 of the requests lost the start of their context, to fit in 96 tokens" in caplog.text
        runs = [lm_tasks.evaluated(model, tasks, lm_tasks.TASKS) for model in (ours, theirs)]
    assert_same_run(*runs, tolerance)
    assert (runs[0]["config"]["model"], runs[0]["config"]["nbkit"]["backend"]) == (str(llm.info), backend)


@pytest.mark.parametrize("multiturn", [False, True])
def test_chat_templates(llm, folder, tasks, multiturn):
    options = {"apply_chat_template": True, "fewshot_as_multiturn": multiturn, "system_instruction": "Be brief."}
    models = nbkit.as_lm_eval(llm), own(folder)
    assert_same_run(*(lm_tasks.evaluated(each, tasks, ["letters", "prefilled"], **options) for each in models))
    assert models[0].chat_template(True) == tiny.BOS_TEMPLATE
    assert models[0].tokenizer_name != nbkit.as_lm_eval(saying("a", chat_template="{{ 1 }}").llm()).tokenizer_name


@pytest.mark.parametrize("options", [{"add_bos_token": False}, {"add_bos_token": True}, {"prefix_token_id": 2}])
def test_options_of_the_tokenizer(llm, folder, options):
    models = nbkit.as_lm_eval(llm, max_length=20, **options), own(folder, max_length=20, **options)
    assert_same_pairs(*models, [pair for pair in PAIRS if "prefix_token_id" not in options or "<s>" not in pair[0]])
    ours, theirs = (asked(each, "loglikelihood_rolling", [(LONG,), ("",), ("a",)]) for each in models)
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_many_prompts_of_all_lengths(llm, folder):
    """More than run at once, with repeats, an empty one and several kinds of options."""
    draw = random.Random(0)
    prompts = ["", "one", "one", "one two", *(LONG[draw.randrange(3) : draw.randrange(5, 200)] for _ in range(30))]
    requests = [(each, {"until": [draw.choice("tea")], "max_gen_toks": draw.randrange(1, 9)}) for each in prompts]
    ours, theirs = (asked(each, "generate_until", requests) for each in (nbkit.as_lm_eval(llm), own(folder)))
    assert ours == theirs
    assert len(set(ours)) > 10


def test_a_variant(llm, folder, tmp_path):
    adapters.save_adapter(folder, tmp_path)
    merged = adapters.with_peft(folder, tmp_path)
    with torch.no_grad():
        merged.model.layers[1].self_attn.o_proj.weight[:, :32] = 0
    theirs = HFLM(merged, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), logits_cache=False)
    variant = llm.with_adapter(tmp_path).without_heads([(1, 0)])
    ours, requests = nbkit.as_lm_eval(variant), [(LONG[:n], {"max_gen_toks": 6}) for n in (9, 50)]
    assert_same_pairs(ours, theirs)
    assert asked(ours, "generate_until", requests) == asked(theirs, "generate_until", requests)
    assert_same_pairs(nbkit.as_lm_eval(llm), own(folder))


def test_beam_search(llm, folder):
    requests = [(LONG[:n], {"max_gen_toks": 6, "num_beams": 3, "length_penalty": 0.5}) for n in (9, 50)]
    assert asked(nbkit.as_lm_eval(llm), "generate_until", requests) == asked(own(folder), "generate_until", requests)


def test_sampling_follows_the_harnesss_seed(llm):
    def samples(seed):
        random.seed(seed)
        options = {"do_sample": True, "temperature": 1.5, "top_k": -1, "num_beams": 1, "max_new_tokens": 6}
        return asked(nbkit.as_lm_eval(llm), "generate_until", [("one", options)] * 4)

    assert samples(0) == samples(0) != samples(1)
    assert len(set(samples(0))) == 4


@pytest.mark.parametrize("style", thinker.STYLES)
def test_a_thinking_model(style, tmp_path, caplog):
    def answer(model, **options):
        prompt = model.apply_chat_template([{"role": "user", "content": thinker.QUESTION}])
        return prompt, asked(model, "generate_until", [(prompt, {"until": ["\n"], "max_gen_toks": 60, **options})])[0]

    with nbkit.load(thinker.saved_thinker(style, tmp_path)) as llm:
        usual, hasty = nbkit.as_lm_eval(llm), nbkit.as_lm_eval(llm, think=False)
        assert answer(usual)[1] == thinker.AFTER_THINKING.split("\n")[0]  # though its thought has a newline
        prompt, text = answer(hasty)
        assert text == thinker.WITHOUT_THINKING
        assert asked(hasty, "loglikelihood", [(prompt + "f", "ee")])[0][1]
        assert not caplog.text
        assert answer(usual, max_gen_toks=14)[1] == ""
        assert "1 of the replies ended while thinking" in caplog.text
        asked(usual, "loglikelihood", [(prompt, "fee")])
        assert ("scored inside it" in caplog.text) == (style == "opened")
        with pytest.raises(NbkitError, match="Pass think=False"):
            asked(nbkit.as_lm_eval(llm, think=True), "loglikelihood", [(prompt, "fee")])


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling", "generate_until"])
def test_after_an_interrupt_the_cache_has_what_was_done(kind, tmp_path):
    def interrupt(state):
        if "done)" in state.label and "(0 of" not in state.label:
            raise KeyboardInterrupt

    more = {"loglikelihood": ["ab"], "generate_until": [{"max_gen_toks": 2}]}.get(kind, [])
    requests = [(f"{number} and so on", *more) for number in range(200)]
    expected = asked(nbkit.as_lm_eval(hashing().llm(), prefix_token_id=0), kind, requests)
    model = CachingLM(nbkit.as_lm_eval(hashing(delay=0.002).llm(), prefix_token_id=0), str(tmp_path / "cache.db"))
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        asked(model, kind, requests)
    assert 0 < len(model.dbdict) < 200
    assert asked(model, kind, requests) == expected
    model.dbdict.close()


@pytest.mark.heavy
def test_llama_server(folder, tasks, tmp_path):
    with (
        real_servers.llama_server_for(tmp_path, "-m", nbkit.convert(folder, "llama_cpp", "f32"), "-c", 512) as url,
        nbkit.load(url) as llm,
    ):
        models = nbkit.as_lm_eval(llm, max_length=96), own(folder, max_length=96)
        assert_same_pairs(*models, [PAIRS[0], *PAIRS[4:8], PAIRS[-1]], 0.05)
        options = {"gen_kwargs": {"repetition_penalty": 1.0}}
        assert_same_run(*(lm_tasks.evaluated(each, tasks, ["letters", "answers"], **options) for each in models), 0.05)


def test_a_backend_that_only_generates(ollama, tasks):
    with nbkit.load(ollama, model="smol") as llm:
        model = nbkit.as_lm_eval(llm)
        results = lm_tasks.evaluated(model, tasks, ["answers"], limit=1)
        assert results["results"]["answers"]["exact_match,trimmed"] == 1
        messages = [{"role": "user", "content": "Count to five."}]
        answers = asked(model, "generate_until", [(model.apply_chat_template(messages), {"max_gen_toks": 5})])
        assert answers == [llm.generate(messages, temperature=0, max_tokens=5).text]
        with pytest.raises(NbkitError, match="runs only generate_until tasks"):
            lm_tasks.evaluated(model, tasks, ["endings"])
        with pytest.raises(NbkitError, match="Leave out max_length"):
            nbkit.as_lm_eval(llm, max_length=100)


def test_what_the_harnesss_own_model_cannot_score(llm):
    """A context of spaces, and a continuation that merges into the context's last token."""
    model = nbkit.as_lm_eval(llm, add_bos_token=False)
    assert asked(model, "loglikelihood", [(" ", "sun")]) == asked(model, "loglikelihood", [("", " sun")])
    assert asked(model, "loglikelihood", [("the sun", "set")])[0][0] < 0
    assert asked(model, "loglikelihood", []) == asked(model, "generate_until", []) == []


@pytest.mark.parametrize(
    ("options", "kind", "request_", "message"),
    [
        ({"max_length": 513}, "", (), "this model reads 512 tokens at a time"),
        ({"prefix_token_id": 10**6}, "", (), "prefix_token_id"),
        ({"think": False}, "", (), "no switch for thinking"),
        ({"template_args": {"tone": 1}}, "", (), "has no variable tone"),
        ({}, "loglikelihood", ("one", ""), "nothing to score after 'one'"),
        ({"max_length": 8}, "loglikelihood", ("one", LONG), "max_length is 8"),
        ({"max_length": 200}, "generate_until", ("one", {}), "Lower max_gen_toks"),
        ({}, "generate_until", ("one", {"num_beam_groups": 4}), 'gen_kwargs={"num_beam_groups": None}'),
    ],
)
def test_errors(llm, options, kind, request_, message):
    with pytest.raises(NbkitError, match=message):
        asked(nbkit.as_lm_eval(llm, **options), kind, [request_])


def test_without_the_package(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(NbkitError, match=r"%pip install .lm-eval"):
        nbkit.as_lm_eval(llm)
    with pytest.raises(NbkitError, match=r"a language model from nbkit\.load"):
        nbkit.as_lm_eval(SMOL)
    subprocess.run([sys.executable, "-c", "import sys, nbkit; assert 'lm_eval' not in sys.modules"], check=True)
