"""What one cell leaves for the next, in a real kernel: chats, results, `%config` and the current model."""

import pickle

import pytest

from nbkit import Chat
from nbkit.models.chat import begin_turn
from tests.support import seeing
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.kernel import ROOT, Kernel
from tests.support.scripted import CHAT, saying

SETUP = """
%load_ext nbkit
import nbkit, pandas as pd
from tests.support.scripted import CHAT, saying, with_logits
echo, twin, mute = (saying(*pieces, chat_template=CHAT).llm() for pieces in (["ok"], ["no"], [" "]))
slow = saying("ok", chat_template=CHAT, delay=0.2, chunk=1).llm()
broken, frail = (saying(*pieces, MemoryError("no room"), chat_template=CHAT).llm() for pieces in ([], ["one"]))
frame = pd.DataFrame({"text": list("abcdefghijkl")})
"""
LONG = "long " * 200


@pytest.fixture(scope="module")
def running():
    with Kernel() as kernel:
        kernel.check(SETUP)
        yield kernel


@pytest.fixture
def kernel(running):
    running.check("talk = []")
    yield running
    names = ("system", "temperature", "min_p")
    running.check("\n".join(f"%config NbkitMagics.{name} = None" for name in names))


def turn(text, line="echo"):
    return f"%%generate {line} --chat talk\n{text}"


def contents(kernel):
    return kernel.value("[message['content'] for message in talk]")


def reading(cell):
    return "tokens" in cell.text


def test_an_early_cell_drops_the_later_turns_and_says_so(kernel):
    cells = [turn("one"), turn("two"), turn("three")]
    for cell in [*cells, cells[2]]:
        assert "Dropped" not in kernel.check(cell).text
    assert "Dropped 1 later turn from talk" in kernel.check(turn("two", "twin")).text
    assert contents(kernel) == ["one", "ok", "two", "no"]
    kernel.check(cells[2])
    assert kernel.value("_gen.prompt") == "[user]one[assistant]ok[user]two[assistant]no[user]three[assistant]"
    assert ["Dropped 2 later turns" in kernel.check(cell).text for cell in cells] == [True, False, False]
    assert contents(kernel) == ["one", "ok", "two", "ok", "three", "ok"]


def test_running_all_again_asks_what_it_asked_the_first_time(kernel):
    kernel.check("talk = [{'role': 'system', 'content': 'A'}]")
    cells = [turn("one"), turn("two", "echo --system B"), turn("three", "echo --system C")]
    prompts = [kernel.check(cell) and kernel.value("_gen.prompt") for cell in cells * 2]
    assert [prompt[:9] for prompt in prompts[:3]] == ["[system]A", "[system]B", "[system]C"]
    assert prompts[3:] == prompts[:3]


@pytest.mark.parametrize("text", [LONG, LONG + "new"], ids=["an early cell", "a new cell"])
def test_a_cell_with_no_answer_leaves_the_chat_as_it_was(kernel, text):
    kernel.check(turn(LONG))
    kernel.check(turn("two"))
    cell, _ = kernel.interrupt_when(turn(text, "slow --system S"), reading)
    assert (cell.reply["ename"], "talk is as it was" in cell.text) == ("KeyboardInterrupt", True)
    assert [kernel.run(turn(text, model)).ok for model in ("broken", "frail", "mute")] == [False, False, True]
    assert contents(kernel) == [LONG, "ok", "two", "ok"]


def test_a_pickled_chat_carries_on_though_it_knows_only_of_questions():
    answer = saying("ok", chat_template=CHAT).llm().generate("x")
    chat = Chat([{"role": "user", "content": "Hello"}])
    assert vars(chat) == {"_questions": {}}  # all that the first release stored
    for cell, system, dropped in (("a", None, 0), ("b", "S", 0), ("a", None, 1)):
        chat = pickle.loads(pickle.dumps(chat))
        assert begin_turn(chat, cell, cell, system).answer(answer) == dropped
    assert [message["content"] for message in chat] == ["Hello", "a", "ok"]


@pytest.mark.parametrize(
    "cell",
    [
        "%%generate base -n 2\nhi",
        "%%generate base -n 2 --over frame\n{{text}}",
        "%%score base --prompt hi\nok",
        "%%compare echo base -n 2\nhi",
    ],
)
def test_a_system_message_that_the_model_cannot_take_is_said_once(kernel, cell):
    kernel.check("base = saying('ok').llm()\n%config NbkitMagics.system = 'Be brief.'")
    assert [kernel.check(cell).text.count("%config's system is left out") for _ in range(2)] == [1, 0]
    assert "left out" not in kernel.check("%%generate echo\nhi").text
    assert kernel.value("_gen.prompt").startswith("[system]Be brief.")


def test_sampling_that_a_server_cannot_take_is_said_once_for_each_value(kernel):
    with Scripted([chunk("served", "stop")]).serving() as url:
        cell = f"%%generate {url}\nhi"
        said = []
        for value in (0.1, 0.1, 0.2):
            kernel.check(f"%config NbkitMagics.min_p = {value}")
            said.append(kernel.check(cell).text.count("%config's min_p is left out"))
        kernel.check(f"%unload {url}")
    assert said == [1, 0, 1]


def test_a_server_is_refused_the_explorer_before_it_answers(kernel):
    with Scripted([chunk("served", "stop")]).serving() as url:
        cell = kernel.run(f"%%generate {url} --explore\nhi")
        kernel.check(f"%unload {url}")
    assert ("so it has no explorer" in cell.printed("stderr"), "served" in cell.text) == (True, False)


def test_a_temperature_that_gemma_cpp_leaves_out_is_said_unless_it_is_greedy(kernel, tmp_path):
    (weights := tmp_path / "tiny-it.sbs").write_bytes(b"SBS\n")
    kernel.check(f"import sys\nsys.path.insert(0, {str(ROOT / 'tests/support/gemma_module')!r})")
    said = []
    for value in (0, 0.5, 0.5):
        kernel.check(f"%config NbkitMagics.temperature = {value}")
        said.append(kernel.check(f"%%generate {weights} -n 2\nhi").text.count("%config's temperature is left out"))
    kernel.check(f"%unload {weights}")
    assert said == [0, 1, 0]


def test_a_bad_default_names_config(kernel):
    kernel.check("%config NbkitMagics.temperature = -1")
    assert "In %config NbkitMagics, temperature must be" in kernel.run("%%generate echo\nhi").printed("stderr")


def test_only_the_cell_s_own_temperature_draws_labels(kernel):
    kernel.check("tilted, kinds = with_logits([0] * 97 + [0.1] + [0] * 159).llm(), ('b', 'a')")
    kernel.check("%config NbkitMagics.temperature = 1")
    kernel.check("%%generate tilted --over frame --choices kinds\n{{text}}")
    assert kernel.value("set(_gen.output)") == {"a"}
    for line, temperature in (("--choices b,a", 0), ("--choices {{kinds}} -t 2", 2), ("-n 1", 1)):
        kernel.check(f"%%generate tilted {line}\nhi")
        assert kernel.value("_gen.config.temperature") == temperature


def test_a_schema_in_braces_keeps_its_class(kernel):
    kernel.check("import pydantic, typing\nclass One(pydantic.BaseModel):\n    n: typing.Literal[1]")
    kernel.check("%%generate echo --schema {{One}}\nhi")
    assert kernel.value("_gen.value == One(n=1)")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%%generate --system be brief\nhi", '--system "be brief"'),
        ("%%generate --system mind frame\nhi", '--system "mind frame"'),
        ("%%generate --image README.md LICENSE\nhi", "repeat --image"),
        ("%%generate --think hard\nhi", "--think takes one of"),
        ("%%generate --draft 4\nhi", "--draft takes no value"),
        ("%%score --prompt say hi\nhi", '--prompt "say hi"'),
        ("%%compare echo twin --system be brief\nhi", '--system "be brief"'),
        ("%%embed --query black cats\nhi", '--query "black cats"'),
        ("%%embed --query big black cats\nhi", '--query "big black cats"'),
    ],
)
def test_a_part_of_an_option_is_not_taken_for_a_model(kernel, cell, cause):
    assert cause in kernel.run(cell).printed("stderr")


def test_a_model_may_still_follow_the_options(kernel):
    kernel.check("%%generate --system brief twin\nhi")
    assert kernel.value("_gen.text") == "no"


@pytest.mark.parametrize(
    ("cell", "own"),
    [
        ("%%generate MODEL -o out\n" + LONG, "_gen"),
        ("%%generate MODEL -o out --over frame\n{{text}}" + LONG, "_gen"),
        ("%%score MODEL -o out\n" + LONG, "_scores"),
        ("%%compare MODEL twin -o out\n" + LONG, "_comparison"),
        ("%bench MODEL -o out -p 900 -n 2 -r 1", "_benchmark"),
    ],
    ids=lambda value: value[:40],
)
def test_a_run_that_is_cut_short_leaves_no_earlier_result(kernel, cell, own):
    def held_after(run):
        kernel.check(f"out = {own} = earlier = object()")
        run()
        return kernel.value(f"[globals().get(name) is earlier for name in ('out', {own!r})]")

    assert held_after(lambda: kernel.run(cell.replace("MODEL", "broken"))) == [False, False]
    assert held_after(lambda: kernel.interrupt_when(cell.replace("MODEL", "slow"), lambda cell: cell.text)) == [
        False,
        False,
    ]
    assert held_after(lambda: kernel.run(cell.replace("MODEL", "./nowhere.gguf"))) == [True, True]


def test_a_cell_may_read_the_result_that_it_replaces(kernel):
    kernel.check("%%generate echo -o out\nhi")
    assert not kernel.run("%%generate echo -o out -t -1\nhi").ok
    kernel.check("%%generate twin --raw -o out\n{{out.text}} {{_gen.text}}")
    assert kernel.value("(out.prompt, out.text)") == ("ok ok", "no")


def test_a_quant_moves_the_current_model_to_its_engine(kernel, tiny_folder):
    kernel.check(f"%model '{tiny_folder}' --backend transformers --dtype float32 --n-ctx 128")
    assert "llama_cpp q8_0 cpu · context 128" in kernel.check("%model --quant q8_0 --as q8").text
    kernel.check("%model --quant q8_0 --as again")
    assert kernel.value("again is q8")
    kernel.check(f"%model '{tiny_folder}:q8_0' --n-ctx 64 --n-gpu-layers 0")
    assert "llama_cpp f32 cpu · context 64" in kernel.check("%model --quant f32").text
    assert "transformers float32 cpu · context 64" in kernel.check("%model --backend transformers").text
    kernel.check(f"own = nbkit.load({str(tiny_folder)!r}, backend='transformers')")
    assert "llama_cpp q8_0" in kernel.check("%model own --quant q8_0").text
    assert kernel.value("own.closed") is False
    assert "transformers has no quant" in kernel.run("%model --backend transformers --quant q8_0").printed("stderr")


def test_a_name_alone_goes_to_the_model_that_a_cell_used(tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    with Kernel() as kernel:
        kernel.check(
            "%load_ext nbkit\nimport nbkit\nfrom tests.support.seeing import circle\nred = circle('red')\n"
            f"nbkit.models.loading._DEFAULTS['vlm'] = {str(tmp_path)!r}"
        )
        kernel.check("%%generate --image red -n 2 --occlusion 1x2\nWhat?")
        assert kernel.value("_occlusion.drops.shape") == (1, 2)
        kernel.check("%model --as v")
        assert kernel.value("(v.info == _gen.model, len(nbkit.models.base.open_models()))") == (True, 1)
        kernel.check("%unload\n%infer red --task ocr\n%model --as reader")
        assert kernel.value("reader.task") == "ocr"
        kernel.check("%unload")
        kernel.check("%%embed --view none\nred")
        kernel.check("%model --as e")
        assert kernel.value("type(e).__name__") == "Embedder"


def test_bench_takes_threads(kernel, tiny_gguf):
    kernel.check(f"%bench '{tiny_gguf}' --n-threads 3 -p 4,8 -n 1 -r 1")
    assert kernel.value("[(row.prompt_tokens, row.n_threads) for row in _benchmark.rows]") == [(4, 3), (8, 3)]
