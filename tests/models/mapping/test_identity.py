"""A checkpoint's rows come back only for the model that gave them, and a run that reuses none says why."""

import json
import random
import shutil
import subprocess
import warnings

import httpx
import pandas as pd
import peft
import pytest
import torch
import transformers

import nbkit
from nbkit import LLM, ModelConfig
from nbkit.engines.engine_runner import EngineRunner
from tests.support import real_servers, tiny
from tests.support.echo import echoing
from tests.support.http_stand_ins import StandIn, chunk
from tests.support.kernel import ROOT, Kernel

FRAME = pd.DataFrame({"text": ["one", "two", "one"]})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


def run(llm, path, frame=FRAME, template="{{text}}", **options):
    """How many rows the model answered, and what was said."""
    before = llm.stats.finished
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        llm.map(frame, template, checkpoint=path, **options)
    return llm.stats.finished - before, " ".join(
        str(each.message) for each in said if "checkpoint" in str(each.message)
    )


def short(llm, path):
    return run(llm, path, max_tokens=3, temperature=0)


def redone(cause, rows=3):
    return 3, f"The checkpoint has {rows} rows, and none is reused: {cause} changed."


def test_a_run_that_reuses_nothing_names_what_changed(path):
    llm = echoing().llm()
    assert [run(llm, path), run(llm, path)] == [(3, ""), (0, "")]
    assert run(llm, path, pd.DataFrame({"text": ["new", "one"]})) == (1, "")
    assert run(llm, path, top_k=3, seed=1) == redone("seed and top_k", 4)
    assert run(llm, path, template="{{text}}?")[1].endswith("the same, but the prompts changed.")
    assert run(echoing(name="another").llm(), path) == redone("the weights", 10)


def test_a_cell_says_it_in_its_view(path):
    with Kernel() as kernel:
        kernel.check("%load_ext nbkit\nimport pandas as pd\nfrom tests.support.echo import echoing")
        kernel.check("llm, frame = echoing().llm(), pd.DataFrame({'n': [1, 2]})")
        kernel.check(f"%%generate llm --over frame --checkpoint {path}\n{{{{n}}}}")
        cell = kernel.check(f"%%generate llm --over frame -n 5 --checkpoint {path}\n{{{{n}}}}")
    assert ("none is reused: max_tokens changed" in cell.text, cell.printed("stderr")) == (True, "")


class TestInMemory:
    @pytest.fixture
    def tokenizer(self, tiny_folder):
        return transformers.AutoTokenizer.from_pretrained(tiny_folder)

    @pytest.fixture
    def model(self, tokenizer):
        return tiny.random_model("llama", tokenizer)

    def test_the_same_model_made_anew_or_in_training_mode_is_the_same(self, tokenizer, path, tmp_path):
        first = nbkit.load(model := tiny.random_model("dropout", tokenizer).eval(), tokenizer=tokenizer)
        assert short(first, path) == (3, "")
        model(**tokenizer("one", truncation=True, max_length=9, return_tensors="pt"), output_hidden_states=True)
        model.save_pretrained(tmp_path / "saved")
        assert short(first, path) == (0, "")
        again = nbkit.load(tiny.random_model("dropout", tokenizer).train(), tokenizer=tokenizer)
        assert short(again, path) == (0, "")
        pd.testing.assert_frame_equal(again.map(FRAME, "{{text}}", max_tokens=3, temperature=0), first.last_map)

    def test_a_hook_and_what_it_reads_count_even_if_it_seldom_acts(self, model, tokenizer, path):
        llm, steering = nbkit.load(model, tokenizer=tokenizer), {"vector": torch.ones(64)}

        def steer(_module, inputs, output):
            return output + steering["vector"] * (inputs[0] == 3)[..., None]

        short(llm, path)
        with model.model.embed_tokens.register_forward_hook(steer):
            assert [short(llm, path), short(llm, path)] == [redone("the hooks"), (0, "")]
            steering["vector"] *= 2
            assert short(llm, path) == redone("the hooks", 6)
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
            assert short(llm, path) == redone("the hooks", 9)
        assert short(llm, path) == (0, "")

    def test_an_adapter_counts_with_its_switch_and_scale(self, model, tokenizer, path):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = peft.get_peft_model(
                model, settings := peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
            )
            model.add_adapter("other", settings)
        llm = nbkit.load(model, tokenizer=tokenizer)
        short(llm, path)
        with model.disable_adapter():
            assert short(llm, path) == redone("the adapters")
        with peft.helpers.rescale_adapter_scale(model, 1.001):
            assert short(llm, path) == redone("the adapters", 6)
        assert short(llm, path) == (0, "")
        model.set_adapter("other")
        assert short(llm, path) == redone("the adapters", 9)

    def test_so_do_the_tokenizer_the_generation_config_and_an_edit_with_no_name(self, model, tokenizer, path):
        def fresh():
            with nbkit.load(model, tokenizer=tokenizer) as llm:
                return short(llm, path)

        fresh()
        tokenizer.add_tokens(["sunset"])
        assert fresh() == redone("the tokenizer")
        model.generation_config.suppress_tokens = [5]
        assert fresh() == redone("the generation config", 6)
        model.model.norm.variance_epsilon = 5
        assert fresh() == redone("the model's answers to two test prompts", 9)


def test_every_file_of_a_folder_counts(tiny_folder, tmp_path, path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    short(nbkit.load(folder, backend="transformers"), path)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<unk>"}')
    assert short(nbkit.load(folder, backend="transformers"), path) == redone("the model's other files")


class Unknown(StandIn):
    """It says `word`, with a logprob that is noisy, or with none."""

    def __init__(self, logprob, noise=0.0):
        super().__init__()
        self.word, self.logprob, self.noise, self.root, self.down = "yes", logprob, noise, "a", False
        self.draw = random.Random(0)

    def answer(self, method, path, body, handler):
        if method == "GET":
            entry = {"id": "m", "root": self.root, "created": len(self.seen)}
            return (200, {"data": [entry]}) if path == "/v1/models" else (404, {})
        if self.down:
            return 500, {"error": "restarting"}
        if self.logprob is None:
            return 200, [chunk(self.word, "stop")]
        top = [{"token": self.word, "logprob": self.logprob + self.noise * self.draw.random()}]
        top.append({"token": "or", "logprob": -3.0})
        return 200, [chunk(self.word, "stop", {"content": [{**top[0], "top_logprobs": top}]})]


@pytest.mark.parametrize(
    ("logprob", "noise", "change", "cause"),
    [
        (None, 0, {"word": "no"}, "the model's answers to two test prompts"),
        (-0.5, 0, {"logprob": -0.55}, "the model's answers to two test prompts"),
        (-0.5, 0.02, {"logprob": -0.9}, "the model's answers to two test prompts"),
        (None, 0, {"root": "b"}, "the server's model"),
    ],
)
def test_an_unknown_server_is_known_by_its_answers(path, logprob, noise, change, cause):
    with (server := Unknown(logprob, noise)).serving() as url, nbkit.load(url) as llm:
        assert [short(llm, path) for _ in range(3)] == [(3, ""), (0, ""), (0, "")]
        usual = dict(vars(server))
        vars(server).update(change)
        assert short(llm, path) == redone(cause)
        vars(server).update(usual, down=True)
        with pytest.raises(nbkit.NbkitError, match="restarting"):
            short(llm, path)
        server.down = False
        assert short(llm, path) == (0, "")


@pytest.fixture(scope="module")
def tuned_gguf(tiny_folder, tmp_path_factory):
    """The tiny model, with the same shapes and slightly other weights."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("tuned") / tiny_folder.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.lm_head.weight.data *= 1.05
    model.save_pretrained(folder)
    return nbkit.convert(folder, "llama_cpp", "f32")


def test_llama_server_restarted_with_other_weights_in_the_same_file(tiny_gguf, tuned_gguf, tmp_path, path, monkeypatch):
    monkeypatch.setattr(real_servers, "free_port", lambda port=real_servers.free_port(): port)  # noqa: B008
    runs = []
    for weights in (tiny_gguf, tiny_gguf, tuned_gguf):
        served = shutil.copy(weights, tmp_path / "model.gguf")
        with real_servers.llama_server_for(tmp_path, "-m", served, "-c", 256) as url, nbkit.load(url) as llm:
            runs += [run(llm, path, choices=["bee", "see"], raw=True) for _ in range(2)]
    assert runs == [(3, ""), *[(0, "")] * 3, redone("the model's answers to two test prompts"), (0, "")]


def test_ollama_given_other_weights_under_the_same_name(tiny_gguf, tuned_gguf, tmp_path, path):
    with real_servers.ollama_for(tmp_path, tiny_gguf) as url, nbkit.load(url) as llm:
        assert [short(llm, path), short(llm, path)] == [(3, ""), (0, "")]
        (tmp_path / "Modelfile").write_text(f"FROM {tuned_gguf}\nPARAMETER num_thread 1")
        env = {"HOME": str(tmp_path), "OLLAMA_HOST": httpx.URL(url).netloc.decode()}
        command = [real_servers.program("ollama"), "create", "smol"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True)
        assert short(llm, path) == redone("the server's model")


class TestFirstRelease:
    """That release wrote the file. Each output was then changed to "saved", which no engine here would say."""

    @pytest.fixture
    def path(self, tmp_path):
        return shutil.copy(ROOT / "tests/data/map-first-release.jsonl", tmp_path / "rows.jsonl")

    def test_the_rows_that_it_got_right_are_reused(self, path):
        llm, texts = echoing().llm(), ["one", "two", "one", "one", "<end>", "x" * 2100]
        for answered in (3, 0):
            assert run(llm, path, pd.DataFrame({"text": texts}), seed=7, max_tokens=4000) == (answered, "")
            assert llm.last_map.output.tolist() == ["saved"] * 3 + texts[3:]
        saved = json.loads(path.read_text().splitlines()[1])
        assert llm.last_map.iloc[0].tolist() == ["saved", saved["confidence"], "eos", 3, None]

    @pytest.mark.parametrize(("space", "answered"), [("", 0), (" ", 1)])
    def test_letters_that_lacked_the_templates_space_are_done_again(self, path, space, answered):
        path.write_text(path.read_text().replace('"choice_probs": null', '"choice_probs": {"A": 1.0}'))
        turns = "{% for m in messages %}{{ 'Bot:SPACE' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
        template = turns.replace("SPACE", space) + "{{ 'Bot:' if add_generation_prompt }}"
        llm = LLM(EngineRunner(echoing, ModelConfig(chat_template=template)))
        assert run(llm, path, FRAME[:1], seed=7, max_tokens=4000)[0] == answered

    @pytest.mark.parametrize(
        ("options", "template", "declared", "cause"),
        [
            ({"choices": ["yes", "no"]}, None, {}, "confidences under choices"),
            ({"regex": "one"}, None, {}, "confidences under regex"),
            ({"max_tokens": 3}, "{{ messages[0].content }}<think>{# </think> #}", {}, "part a thought"),
            ({"max_tokens": 2}, None, {"suppress_tokens": [111]}, "suppresses"),
            ({"max_tokens": 9}, None, {}, "other settings"),
        ],
    )
    def test_the_rest_are_done_again(self, path, options, template, declared, cause):
        llm = LLM(EngineRunner(echoing, ModelConfig(chat_template=template), declared=declared))
        answered, said = run(llm, path, FRAME[:1], **options)
        assert (answered, cause in said) == (1, True), said
