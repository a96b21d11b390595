"""The magics, in a real kernel."""

import json
import shutil

import pytest

from tests.support.http_stand_ins import Scripted, chunk
from tests.support.hub import Hub
from tests.support.kernel import Kernel
from tests.support.reference import QUESTION, SMOL

SETUP = """
%load_ext nbkit
import nbkit, psutil
from tests.support.scripted import CHAT, saying
echo = saying("ok", chat_template=CHAT).llm()
x, trick = 7, "{{x}}"
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


@pytest.fixture(scope="module", params=["transformers", "llama_cpp"])
def smol(request, kernel):
    kernel.check(f"%model {SMOL} --backend {request.param} --as smol")
    return kernel


def test_the_first_cell_loads_the_default_model_and_streams():
    with Kernel() as kernel:
        kernel.check("%load_ext nbkit")
        cell = kernel.check(f"%%generate --profile -n 30 -t 0 -o answer\n{QUESTION}")
        text = kernel.value("answer.text")
        assert kernel.value("answer is _gen")
    answer, profile = cell.outputs
    assert f"No model was chosen, so this uses {SMOL}" in answer["text/plain"]
    assert text.startswith("The sky is blue")
    assert text in answer["text/plain"]
    assert "application/vnd.plotly.v1+json" in profile
    shown = [frame["content"]["data"]["text/plain"] for frame in cell.frames]
    assert len({each for each in shown if each.startswith("The sky") and text not in each}) > 1
    assert not cell.of_type("comm_open", "stream")


def test_an_interrupt_keeps_the_partial_answer_and_the_next_run_is_clean(smol):
    code = f"%%generate --seed 1 --min-tokens {{0}} -n {{0}}\n{QUESTION}"
    smol.check(code.format(12))
    clean = smol.value("[(t.id, t.logprob) for t in _gen.tokens]")
    cell, seconds = smol.interrupt_when(code.format(4000), lambda cell: "tokens/s" in cell.text)
    assert (cell.reply["ename"], seconds < 1) == ("KeyboardInterrupt", True)
    assert cell.of_type("error")[0]["content"]["traceback"] == ["KeyboardInterrupt"]
    text, reason = smol.value("(_gen.text, _gen.stop_reason.value)")
    assert (reason, bool(text), text in cell.text, "interrupted" in cell.html) == ("user", True, True, True)
    smol.check(code.format(12))
    assert smol.value("[(t.id, t.logprob) for t in _gen.tokens]") == clean


def test_a_long_prefill_shows_progress_and_can_be_interrupted(smol):
    short = "%%generate --raw --seed 1 -n 4\n" + "word " * 100
    smol.check(short)
    clean = smol.value("[(t.id, t.logprob) for t in _gen.tokens]")
    cell, seconds = smol.interrupt_when(short + "word " * 3900, lambda cell: "of 4,001 tokens" in cell.text)
    assert (cell.reply["ename"], seconds < 1) == ("KeyboardInterrupt", True)
    assert smol.value("(_gen.text, _gen.stop_reason.value)") == ("", "user")
    smol.check(short)
    assert smol.value("[(t.id, t.logprob) for t in _gen.tokens]") == clean


def test_score(smol):
    cell = smol.check("%%score -o s --by rank\nThe capital of France is Paris.")
    assert smol.value("(s is _scores, s.text, s.logprob == smol.score(s.text).logprob)") == (
        True,
        "The capital of France is Paris.",
        True,
    )
    assert "perplexity" in cell.text
    smol.check('%%score smol --prompt "What is {{x}} + 1?" --system brief\n8')
    assert "What is 7 + 1?" in smol.value("_scores.prompt")


def test_running_a_model_line_again_reuses_the_model(smol):
    smol.check(f"first = smol\n%model {SMOL} --backend {smol.value('smol.info.backend')} --as smol")
    assert smol.value("first is smol")
    listing = smol.check("%model").text
    assert "smol, first, (current)" in listing
    assert "llama_cpp" in listing


@pytest.mark.parametrize(
    "body",
    ['{"a": {"b": 1}} costs $5', r"\frac{x}{y}", ">>> 1+1\n2", "In [1]: x", "  indented\n   \n!ls ?  ", "%time x"],
)
def test_the_body_reaches_the_model_as_typed(kernel, body):
    cell = kernel.check(f"\n%%generate echo --raw\n{body}\n")
    assert kernel.value("_gen.prompt") == body
    assert "as typed" not in cell.text


def test_a_magic_called_from_code_keeps_its_own_body(kernel):
    kernel.check("%%time\nget_ipython().run_cell_magic('generate', 'echo --raw', 'inner')")
    assert kernel.value("_gen.prompt") == "inner"
    kernel.check("%%time\n%%generate echo --raw\n>>> 1+1")
    assert kernel.value("_gen.prompt") == ">>> 1+1"


def test_options_alone_vary_the_current_model(kernel, tiny_folder):
    kernel.check(f"%model '{tiny_folder}' --backend llama_cpp --quant f32")
    assert "llama_cpp f32 cpu · context 128" in kernel.check("%model --n-ctx 128").text
    assert kernel.check("%model").text.count("tiny llama") == 1


def test_a_url_names_the_model_that_was_loaded_from_it(kernel):
    with Scripted([chunk("served", "stop")], models=("a", "b")).serving() as url:
        assert (
            "served"
            in kernel.check(f"%model {url} --model b\nget_ipython().run_cell_magic('generate', '{url}', 'hi')").text
        )
        assert "Unloaded b" in kernel.check(f"%unload {url}").text


def test_filling_and_its_hint(kernel):
    cell = kernel.check('%%generate echo --system "$x^2$ \\frac{1}{2} {x}"\n{{x}} {{trick}} {x}')
    assert kernel.value("_gen.prompt") == r"[system]$x^2$ \frac{1}{2} {x}[user]7 {{x}} {x}[assistant]"
    assert "write {{x}}" in cell.text
    kernel.check("%%generate echo --raw --literal\n{{nope}}")
    assert kernel.value("_gen.prompt") == "{{nope}}"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%generate echo -t -1\nhi", "temperature"),
        ("%%generate echo --top-q 1\nhi", "no option --top-q"),
        ("%%generate echo\n{{nope}}", "names no variable"),
        ("%%generate x\nhi", "x holds"),
        ("%%generate echo\n" + "long " * 30_000, "150017 tokens"),
        ("%model ./nowhere.gguf", "no file or folder"),
        ("%unload nobody", "No loaded model is called nobody"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_one_line_and_the_model_lives_on(kernel, code, message):
    cell = kernel.run(code)
    (line,) = cell.printed("stderr").splitlines()
    assert message in line
    assert (cell.ok, cell.of_type("error"), cell.html) == (False, [], "")
    assert "ok" in kernel.check("%%generate echo\nhi").text


def test_an_engine_error_reaches_the_cell_below_the_partial_text(kernel):
    kernel.check("frail = saying('one', ' two', MemoryError('no room')).llm()")
    cell = kernel.run("%%generate frail -o partial\nhi")
    assert (cell.ok, "one two" in cell.text, "no room" in cell.printed("stderr")) == (False, True, True)
    assert kernel.value("partial.stop_reason.value") == "error"
    kernel.check("%%generate frail -n 2\nhi")


def test_config_sets_defaults_and_options_win(kernel):
    kernel.check("%config NbkitMagics.temperature = 0.25\n%config NbkitMagics.top_k = 3\n%reload_ext nbkit")
    kernel.check("%%generate echo --top-k 9\nhi")
    kernel.check("%config NbkitMagics.temperature = None\n%config NbkitMagics.top_k = None")
    assert kernel.value("(_gen.config.temperature, _gen.config.top_k)") == (0.25, 9)


def test_a_chat_replaces_a_cells_turn_and_python_can_edit_it(kernel):
    first, second = "%%generate echo --chat talk --system S\none", "%%generate echo --chat talk\ntwo"
    for cell in (first, second, second):
        kernel.check(cell)
    assert kernel.value("_gen.prompt") == "[system]S[user]one[assistant]ok[user]two[assistant]"
    kernel.check(first)
    assert kernel.value("(_gen.prompt, len(talk))") == ("[system]S[user]one[assistant]", 3)
    kernel.check("talk[2]['content'] = 'edited'\nslow = saying('a', repeat=True, delay=0.01, chat_template=CHAT).llm()")
    kernel.interrupt_when(second.replace("echo", "slow"), lambda cell: "aaa" in cell.text)
    assert kernel.value("('edited' in _gen.prompt, len(talk), talk[-1]['content'] == _gen.text)") == (True, 5, True)
    kernel.check("%%generate echo\nalone")
    assert kernel.value("_gen.prompt") == "[user]alone[assistant]"
    assert "other than chat messages" in kernel.run("%%generate echo --chat x\nhi").printed("stderr")


def test_constraints_and_compare_from_a_cell(kernel):
    cell = kernel.check('%%generate echo --choices yes "not at all" -o picked\n' + "long " * 100)
    assert (kernel.value("list(picked.choice_probs)"), "%  not at all" in cell.text) == (["yes", "not at all"], True)
    kernel.check("shape, twin = {'const': [1]}, saying('no', chat_template=CHAT).llm()")
    kernel.check("%%generate echo --schema shape\nhi")
    assert kernel.value("_gen.value") == [1]
    assert "mean KL" in kernel.check("%%compare echo twin --text -o both\nsome text").text
    assert kernel.value("(both.text, list(both.summary.index))") == ("some text", ["echo", "twin"])


def test_code_goes_to_a_new_cell_and_is_not_run(kernel):
    kernel.check(r"coder = saying('Sure:\n```python\nran = True\n```').llm()")
    cell = kernel.check("%%generate coder -f code\nhi")
    assert cell.reply["payload"] == [{"source": "set_next_input", "text": "ran = True", "replace": False}]
    assert not kernel.value("'ran' in globals()")


def test_help_and_completion(kernel):
    page = kernel.check("%%generate?").reply["payload"][0]["data"]["text/plain"]
    assert "--repetition-penalty X" in page
    assert sorted(kernel.complete("%%generate --top-")) == ["--top-k", "--top-logprobs", "--top-p"]
    assert kernel.complete("%%generate ec") == ["echo"]
    assert kernel.complete("%%generate echo --by=e") == ["entropy"]
    assert kernel.complete("%model m --backend ll") == ["llama_cpp"]
    assert SMOL in kernel.complete("%model HuggingFaceTB/Smol")
    assert "print" in kernel.complete("pri")


def test_a_path_may_have_spaces_and_a_tilde(tiny_folder):
    with Kernel(env={"HOME": str(tiny_folder.parent)}) as kernel:
        assert "tiny llama · transformers" in kernel.check('%load_ext nbkit\n%model "~/tiny llama"').text


def test_a_fast_long_answer_sends_few_and_bounded_updates(kernel):
    kernel.check("fast = saying(' a', ' bb', '\\n', repeat=True).llm()")
    cell = kernel.check("%%generate fast -n 20000\nhi")
    *live, final = cell.frames
    sent = [frame["header"]["date"].timestamp() for frame in live]
    assert all(later - earlier >= 1 for earlier, later in zip(sent, sent[15:], strict=False))
    assert max(len(json.dumps(frame["content"])) for frame in live) < 40_000
    assert final["content"]["data"]["text/html"].count("<i title>") == 20_000


def test_a_first_download_shows_progress_and_opens_no_widget(tiny_folder, tmp_path):
    hub = Hub({"org/tiny": {path.name: path.read_bytes() for path in tiny_folder.iterdir()}})
    with hub.serving() as url, Kernel(env={"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}) as kernel:
        kernel.check("import ipywidgets\n%load_ext nbkit")
        cell = kernel.check("%%generate org/tiny -n 3\none")
        shutil.rmtree(tmp_path / "hub")
        in_python = kernel.check("import nbkit; llm = nbkit.load('org/tiny')")
    for each in (cell, in_python):
        assert not each.of_type("comm_open", "stream")
        assert any("Downloading" in frame["content"]["data"]["text/plain"] for frame in each.frames)
    assert in_python.text == ""


@pytest.mark.parametrize(
    "backend",
    ["transformers", "llama_cpp", *(pytest.param(name, marks=pytest.mark.extras) for name in ("mlx", "onnx"))],
)
def test_unloading_frees_the_weights_though_outputs_and_tracebacks_remain(kernel, backend):
    kernel.check(f"%model {SMOL} --backend {backend} --dtype float32 --device cpu --n-ctx 256 --as big\nbig")
    assert "The sky is" in kernel.check(f"%%generate -t 0 -n 3\n{QUESTION}").text
    assert not kernel.run("big.generate('hi', accept=lambda token: 1 / 0)").ok
    loaded = kernel.value("psutil.Process().memory_info().rss")
    assert "Unloaded SmolLM2" in kernel.check("%unload big").text
    assert loaded - kernel.value("psutil.Process().memory_info().rss") > 400e6  # of 538 MB of weights
    assert "has been unloaded" in kernel.run("%%generate big\nhi").printed("stderr")
