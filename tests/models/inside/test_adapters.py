"""`with_adapter`, and `load` on an adapter. Expected values are peft's, and mlx-lm's for its own adapters."""

import contextlib
import gc
import json
import pickle
import shutil
import weakref

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers

import nbkit
from nbkit import NbkitError
from nbkit.models.base import client_of
from nbkit.models.loading import load_in_context
from nbkit.models.mapping.keys import model_digest
from nbkit.models.stream import wait_for
from tests.support import families, reference, tiny
from tests.support.adapters import TEXT, base_model, gap, save_adapter, scores, with_peft

OPTIONS = {"transformers": {}, "mlx": {"backend": "mlx"}, "llama_cpp": {"backend": "llama_cpp", "quant": "f32"}}
TOLERANCE = {"transformers": 1e-3, "mlx": 1e-3, "llama_cpp": 0.02}
GREEDY = {"temperature": 0, "max_tokens": 6, "raw": True}
IN_PYTHON = pytest.mark.parametrize("backend", ["transformers", "mlx"])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def base(home):
    (home / "base").mkdir()
    return families.save("llama3", home / "base")


@pytest.fixture(scope="module")
def words(base):
    return transformers.AutoTokenizer.from_pretrained(base)


@pytest.fixture(scope="module")
def lora(base, home):
    """With all that llama.cpp's converter would get wrong or that a lens could miss."""
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}, "use_rslora": True}
    targets = r".*(_proj|lm_head|embed_tokens)"
    return save_adapter(base, home / "lora", spread=0.03, target_modules=targets, **patterns)


@pytest.fixture(scope="module")
def other(base, home):
    return save_adapter(base, home / "other", seed=1, spread=0.1, saving={"safe_serialization": False})


@pytest.fixture(scope="module")
def loaded(base):
    models = {}
    yield lambda name: models.get(name) or models.setdefault(name, nbkit.load(base, **OPTIONS[name]))
    for model in models.values():
        model.close()


@pytest.fixture(params=["transformers", "mlx", pytest.param("llama_cpp", marks=pytest.mark.heavy)])
def llm(request, loaded):
    return loaded(request.param)


def agrees(llm, model, words):
    return gap(llm, model, words) < TOLERANCE[llm.info.backend]


def edited(adapter, folder, **settings):
    path = shutil.copytree(adapter, folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


class TestOnEveryEngine:
    def test_it_equals_the_merged_model_and_leaves_the_base(self, llm, base, lora, words):
        before, merged = scores(llm), with_peft(base, lora)
        with llm.with_adapter(lora) as tuned:
            assert agrees(tuned, merged, words)
            assert gap(llm, merged, words) > 0.5
            assert scores(llm) == before
            assert agrees(tuned, merged, words)
        assert scores(llm) == before

    def test_scales_and_stacks(self, llm, base, lora, other, words):
        half = llm.with_adapter(lora, scale=0.5)
        assert agrees(half, with_peft(base, lora, scale=0.5), words)
        assert agrees(half.with_adapter(lora, 0.5).with_adapter(other), with_peft(base, lora, other), words)
        assert agrees(llm.with_adapter(lora, scale=0), base_model(base), words)

    def test_a_batch_that_mixes_the_base_and_variants(self, llm, base, lora, other, words):
        models = [llm, llm.with_adapter(lora), llm.with_adapter(other)]
        expected = [base_model(base), with_peft(base, lora), with_peft(base, other)]
        prompts = [words.encode(text) for text in (TEXT, TEXT + " two")]
        jobs = [[client_of(model).start_generating(ids, GREEDY) for ids in prompts] for model in models]
        for own, model in zip(jobs, expected, strict=True):
            for job, ids in zip(own, prompts, strict=True):
                wait_for(job)
                wanted = reference.logprobs(model, ids + reference.ids_of(job.result()))[len(ids) - 1 :]
                assert reference.logprobs_of(job.result()) == pytest.approx(wanted, abs=TOLERANCE[llm.info.backend])

    def test_looking_inside_and_steering(self, llm, base, lora, words, tmp_path):
        for part in (with_peft(base, lora), words):
            part.save_pretrained(tmp_path)
        tuned, close = llm.with_adapter(lora), {"abs": 2e-3}
        with nbkit.load(tmp_path) as merged:
            assert tuned.lens(TEXT).logprobs[:, :-1] == pytest.approx(merged.lens(TEXT).logprobs[:, :-1], **close)
            assert tuned.attention(TEXT).weights == pytest.approx(merged.attention(TEXT).weights, **close)
            texts = [5, 270, 280, 290], [5, 275, 280, 290], 300, 301
            for by in ("layer", "head"):
                assert tuned.patch(*texts, by).effects == pytest.approx(merged.patch(*texts, by).effects, abs=0.01)
            push = nbkit.Direction(vector=np.linspace(-1, 1, 64, dtype=np.float32), layer=1)
            expected = scores(merged.with_steering(push).without_heads([(0, 1)]))
        assert scores(tuned.with_steering(push).without_heads([(0, 1)])) == pytest.approx(expected, **close)
        assert scores(llm.without_heads([(0, 1)]).with_steering(push).with_adapter(lora)) == pytest.approx(
            expected, **close
        )

    def test_variants_share_an_adapter_which_goes_with_the_last(self, llm, lora, other):
        def held():
            adapters = client_of(llm).engine_runner()._owner.call(lambda scheduler: scheduler.engine._adapters)
            return set(vars(adapters).get("_parts", vars(adapters).get("_handles")))

        gc.collect()
        first, half, second = llm.with_adapter(lora), llm.with_adapter(lora, 0.5), llm.with_adapter(other)
        expected = scores(half)
        assert len(held()) == 2
        first.close()
        del second
        assert len(held()) == 1
        assert scores(half) == expected
        half.close()
        assert not held()
        assert scores(llm.with_adapter(lora, 0.5)) == expected

    def test_another_base_of_the_same_shape_is_refused(self, llm, base, lora, words, tmp_path):
        model = base_model(base)
        with torch.no_grad():
            model.model.layers[1].mlp.up_proj.weight.mul_(1.02)
        model.save_pretrained(tmp_path / "base")
        foreign = edited(lora, tmp_path / "foreign", base_model_name_or_path=str(tmp_path / "base"))
        with pytest.raises(NbkitError, match=r"another model: their weights differ.*up_proj.*check_base=False"):
            llm.with_adapter(foreign)
        if llm.info.backend != "llama_cpp":
            assert agrees(llm.with_adapter(foreign, check_base=False), with_peft(base, lora), words)

    def test_one_that_is_untrained_or_was_saved_without_weights(self, llm, base, words, tmp_path):
        weights = save_adapter(base, tmp_path, spread=0) / "adapter_model.safetensors"
        assert agrees(llm.with_adapter(tmp_path), base_model(base), words)
        for tensors in ({name: torch.empty(0) for name in safetensors.torch.load_file(weights)}, {}):
            safetensors.torch.save_file(tensors, weights)
            with pytest.raises(NbkitError, match="saved without its weights"):
                llm.with_adapter(tmp_path)

    @pytest.mark.parametrize("change", [{"intermediate_size": 96}, {"num_hidden_layers": 3}])
    def test_another_shape_is_refused(self, llm, change, tmp_path):
        foreign = save_adapter(families.save("llama3", tmp_path, **change), tmp_path / "foreign")
        before = scores(llm)
        with pytest.raises(NbkitError, match="does not fit base"):
            llm.with_adapter(foreign, check_base=False)
        assert scores(llm) == before


class TestKinds:
    @IN_PYTHON
    @pytest.mark.parametrize(
        ("family", "changes", "settings"),
        [
            ("qwen2", {}, {"use_dora": True}),
            ("qwen2", {}, {"bias": "all", "lora_bias": True}),
            ("phi3", {}, {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
            ("gemma2", {}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),  # which are tied, and scaled
            ("gemma3", {}, {}),
            ("lfm2", {}, {}),
        ],
    )
    def test_equals_peft(self, backend, family, changes, settings, tmp_path):
        adapter = save_adapter(families.save(family, tmp_path, **changes), tmp_path / "lora", **settings)
        words = transformers.AutoTokenizer.from_pretrained(tmp_path)
        with nbkit.load(tmp_path, backend=backend) as llm:
            before = scores(llm)
            assert agrees(llm.with_adapter(adapter), with_peft(tmp_path, adapter, merge=False), words)
            assert scores(llm) == before

    @pytest.mark.parametrize(
        ("family", "settings"),
        [
            ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
            ("qwen3", {"trainable_token_indices": list(range(259, 300))}),
        ],
    )
    def test_what_only_transformers_applies(self, family, settings, tmp_path):
        adapter = save_adapter(families.save(family, tmp_path), tmp_path / "lora", **settings)
        words = transformers.AutoTokenizer.from_pretrained(tmp_path)
        with nbkit.load(adapter) as tuned:
            assert agrees(tuned, with_peft(tmp_path, adapter), words)
        with pytest.raises(NbkitError, match=f"{list(settings)[-1]}.*Use the transformers backend"):
            nbkit.load(adapter, backend="mlx")

    def test_trained_tokens_that_were_saved_with_a_tied_head(self, tmp_path):
        base = families.save("llama3", tmp_path, tie_word_embeddings=True)
        settings = {"trainable_token_indices": list(range(259, 300)), "saving": {"save_embedding_layers": True}}
        expected = with_peft(base, adapter := save_adapter(base, tmp_path / "lora", **settings), merge=False)
        with nbkit.load(adapter) as tuned:
            assert agrees(tuned, expected, transformers.AutoTokenizer.from_pretrained(base))

    @pytest.mark.heavy
    def test_gpt2_stores_its_weights_the_other_way_round(self, tmp_path):
        words = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        model = tiny.random_model("dropout", words)
        model.config.architectures, model.config.n_ctx = [type(model).__name__], model.config.n_positions
        for part in (model.config, words):
            part.save_pretrained(tmp_path)
        safetensors.torch.save_model(model.transformer, tmp_path / "model.safetensors")  # as on the hub, for MLX
        merged = with_peft(tmp_path, adapter := save_adapter(tmp_path, tmp_path / "lora"))
        for options in OPTIONS.values():
            with nbkit.load(adapter, **options) as tuned:
                assert agrees(tuned, merged, words)

    @pytest.mark.parametrize("bits", [4, 8])
    def test_a_base_in_bitsandbytes(self, bits, base, other, words, tmp_path):
        def quantized():
            config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
            return transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")

        with nbkit.load(quantized(), tokenizer=words) as llm:
            assert agrees(llm.with_adapter(other), with_peft(quantized(), other, merge=False), words)
            with contextlib.suppress(NbkitError):  # on a CPU, peft's DoRA breaks a layer of 8 bits
                llm.with_adapter(save_adapter(base, tmp_path, use_dora=True))
            llm.map([{"n": 1}], "{{n}}", max_tokens=1, checkpoint=tmp_path / "rows.jsonl")  # which reads the weights
            assert agrees(llm, quantized(), words)

    @IN_PYTHON
    def test_dora_lies_beneath_a_stack_and_is_not_scaled(self, backend, loaded, base, other, words, tmp_path):
        llm, dora = loaded(backend), save_adapter(base, tmp_path, use_dora=True)
        assert agrees(llm.with_adapter(other).with_adapter(dora), with_peft(base, dora, other), words)
        with pytest.raises(NbkitError, match="DoRA's magnitudes, which cannot be scaled"):
            llm.with_adapter(dora, scale=0.5)
        with pytest.raises(NbkitError, match="Only one such adapter"):
            llm.with_adapter(dora).with_adapter(dora)

    @IN_PYTHON
    @pytest.mark.parametrize("trained", [None, ["embed_tokens", "lm_head"]])
    def test_added_tokens_and_a_template_are_the_variants_alone(self, backend, trained, loaded, base, tmp_path):
        words, model = transformers.AutoTokenizer.from_pretrained(base), base_model(base)
        words.add_special_tokens({"eos_token": "<|done|>"})
        words.chat_template = "{{ messages[0].content }}<|done|>"
        model.resize_token_embeddings(len(words), mean_resizing=False)
        save_adapter(model, tmp_path, saving={"save_embedding_layers": True}, modules_to_save=trained)
        llm, expected = loaded(backend), base_model(base)
        with pytest.raises(NbkitError, match="Save its tokenizer"):
            llm.with_adapter(tmp_path)
        words.save_pretrained(tmp_path)
        expected.resize_token_embeddings(len(words), mean_resizing=False)
        tuned = llm.with_adapter(tmp_path)
        assert gap(tuned, with_peft(expected, tmp_path), words, "one<|done|>") < 1e-3
        assert tuned.generate("one", max_tokens=1).prompt_ids[-1] == words.eos_token_id
        assert llm.generate("one", max_tokens=1).prompt.endswith("[assistant]")

    def test_a_template_that_was_passed_to_load_stays(self, base, lora, words, tmp_path):
        words.save_pretrained(own := edited(lora, tmp_path / "own"))
        (own / "chat_template.jinja").write_text("own {{ messages[0].content }}")
        for template, prompt in ((None, "own a"), ("mine {{ messages[0].content }}", "mine a")):
            with nbkit.load(own, chat_template=template) as tuned:
                assert tuned.generate("a", max_tokens=1).prompt == prompt

    @pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "lora"), ("gemma2", "lora"), ("qwen2", "dora")])
    def test_one_of_mlx_lms_own(self, family, kind, tmp_path):
        import mlx.core as mx
        import mlx_lm
        from mlx.utils import tree_flatten
        from mlx_lm.tuner.utils import linear_to_lora_layers

        (adapter := tmp_path / "adapters").mkdir()
        (tmp_path / "base").mkdir()
        base = nbkit.convert(families.save(family, tmp_path / "base", rope_parameters=None), "mlx", "8bit")
        model, words = mlx_lm.load(base)
        keys = {"keys": ["model.embed_tokens", "mlp.up_proj"]} if family == "gemma2" else {}
        settings = {"rank": 4, "scale": 3.0, "dropout": 0.0, **keys}
        model.freeze()
        linear_to_lora_layers(model, 1, settings, use_dora=kind == "dora")
        mx.random.seed(0)
        trained = {
            name: each + 0.05 * mx.random.normal(each.shape)
            for name, each in tree_flatten(model.trainable_parameters())
        }
        model.load_weights(list(trained.items()), strict=False)
        mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
        config = {"model": str(base), "fine_tune_type": kind, "num_layers": 1, "lora_parameters": settings}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        ids = words.encode(TEXT)
        rows = torch.tensor(np.array(model(mx.array([ids]))[0])).log_softmax(-1)
        with nbkit.load(adapter) as tuned:
            assert scores(tuned) == pytest.approx(rows[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"peft_type": "ADALORA"}, "applies only LoRA.*merge_and_unload"),
            ({"alora_invocation_tokens": [5]}, "activated LoRA"),
            ({"layer_replication": [[0, 2], [1, 2]]}, "adds blocks"),
            ({"init_lora_weights": "pissa"}, "changes the base's own weights"),
            ({"task_type": "SEQ_CLS"}, "not to generate text"),
            ({"r": 5}, "size mismatch"),
            ({"target_modules": ["q_proj"]}, "no place for"),
            ({"target_modules": ".*_proj|lm_head"}, "no weights for lm_head"),
        ],
    )
    def test_refusals(self, loaded, other, settings, message, tmp_path):
        with pytest.raises(NbkitError, match=message):
            loaded("transformers").with_adapter(edited(other, tmp_path / "edited", **settings))

    def test_bad_input(self, loaded, base, lora, tmp_path):
        weights = edited(lora, tmp_path / "cut") / "adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-9])
        cases = {base: "not an adapter", weights: "truncated", tmp_path: "name one of: cut", None: "must be a LoRA's"}
        for source, message in cases.items():
            with pytest.raises(NbkitError, match=message):
                loaded("transformers").with_adapter(source)
        with pytest.raises(NbkitError, match="scale must be"):
            loaded("transformers").with_adapter(lora, float("nan"))
        for backend, message in (("onnx", "fixed graph"), ("vllm", "a server has its own weights")):
            with pytest.raises(NbkitError, match=message):
                nbkit.load(lora, backend=backend)


@pytest.mark.heavy
class TestReadyMadeGguf:
    @pytest.fixture
    def gguf(self, base):
        with nbkit.load(nbkit.convert(base, "llama_cpp", "f32")) as llm:
            yield llm

    def test_with_no_config_at_hand_and_then_as_a_gguf_adapter(self, gguf, loaded, base, other, words, tmp_path):
        tuned = gguf.with_adapter(edited(other, tmp_path / "moved", base_model_name_or_path="/mnt/cluster/base"))
        assert agrees(tuned, with_peft(base, other), words)
        converted = shutil.copy(client_of(tuned).context[0].path, tmp_path / "lora.gguf")
        assert scores(gguf.with_adapter(converted)) == scores(tuned)
        with pytest.raises(NbkitError, match=r"is an adapter, not a model.*with_adapter"):
            nbkit.load(converted)
        with pytest.raises(NbkitError, match="backend='llama_cpp'"):
            loaded("transformers").with_adapter(converted)
        with pytest.raises(NbkitError, match="a whole model"):
            gguf.with_adapter(gguf.info.source)
        for size in (200, converted.stat().st_size - 64):
            (cut := tmp_path / "cut.gguf").write_bytes(converted.read_bytes()[:size])
            with pytest.raises(NbkitError, match="truncated"):
                gguf.with_adapter(cut)

    def test_what_llama_cpp_lacks_and_another_base(self, gguf, base, tiny_folder, tmp_path):
        with pytest.raises(NbkitError, match=r"DoRA's magnitudes, which llama\.cpp cannot apply"):
            gguf.with_adapter(save_adapter(base, tmp_path / "dora", use_dora=True))
        with pytest.raises(NbkitError, match="their weights differ"):
            gguf.with_adapter(save_adapter(tiny_folder, tmp_path / "foreign"))


class TestLoading:
    def test_closing_it_frees_its_base(self, base, lora, words):
        with nbkit.load(lora) as tuned:
            assert agrees(tuned, with_peft(base, lora), words)
            assert tuned.info.label.startswith("base, adapter lora (")
            root = weakref.ref(client_of(tuned).root)
        assert root() is None

    def test_a_base_beside_it_or_above_it_or_on_another_machine(self, base, lora, words, tmp_path):
        shutil.copytree(base, tmp_path / "models/base")
        beside = edited(lora, tmp_path / "beside", base_model_name_or_path="/mnt/cluster/base")
        with pytest.raises(NbkitError, match=r"/mnt/cluster/base, which is not on this machine.*with_adapter"):
            nbkit.load(beside)
        shutil.copytree(base, beside, dirs_exist_ok=True)
        for source in (beside, edited(lora, tmp_path / "out/run", base_model_name_or_path="./models/base")):
            with nbkit.load(source) as tuned:
                assert agrees(tuned, with_peft(base, lora), words)

    def test_a_merged_model_beside_it_does_not_get_it_twice(self, base, lora, words, tmp_path):
        merged = with_peft(base, lora)
        for part in (merged, words):
            part.save_pretrained(tmp_path)
        with nbkit.load(shutil.copytree(lora, tmp_path, dirs_exist_ok=True)) as tuned:
            assert agrees(tuned, merged, words)

    def test_the_weights_are_shared_and_a_model_in_memory_stays_as_it_was(self, base, lora, words):
        model = base_model(base)
        described, state = repr(model), torch.random.get_rng_state()
        with nbkit.load(model, tokenizer=words) as llm:
            tuned = llm.with_adapter(lora)
            assert torch.equal(torch.random.get_rng_state(), state)
            assert agrees(tuned, with_peft(base, lora), words)
            (parts,) = client_of(llm).engine_runner()._owner.owned.engine._adapters._parts.values()
            added = {each.data_ptr(): each.nbytes for part in parts.values() for each in part.module.parameters()}
            for own in model.parameters():
                added.pop(own.data_ptr(), None)
            shapes = client_of(tuned).context[0].files.shapes
            assert sum(added.values()) == sum(4 * np.prod(shape) for name, shape in shapes.items() if "lora_" in name)
        assert repr(model) == described
        assert all(each.requires_grad for each in model.parameters())
        assert not any("forward" in vars(each) for each in model.modules())

    def test_training_again_into_the_same_folder(self, loaded, base, words, tmp_path):
        llm, frame, checkpoint = loaded("transformers"), pd.DataFrame({"text": ["one"]}), tmp_path / "rows.jsonl"
        first = llm.with_adapter(save_adapter(base, tmp_path / "lora", spread=0.3))
        before, client = scores(first), client_of(first)
        recipe = client.origin.source, client.origin.config, pickle.loads(pickle.dumps(client.context))
        with load_in_context(*recipe) as elsewhere:  # as a Ray worker does
            assert (scores(elsewhere), model_digest(client_of(elsewhere))) == (before, model_digest(client))
        old = first.map(frame, "{{text}}", checkpoint=checkpoint, **GREEDY)
        second = llm.with_adapter(save_adapter(base, tmp_path / "lora", seed=5, spread=0.3))
        assert agrees(second, with_peft(base, tmp_path / "lora"), words)
        assert scores(first) == before
        assert first.info.label != second.info.label
        with pytest.warns(UserWarning, match="the variant's adapters"):
            new = second.map(frame, "{{text}}", checkpoint=checkpoint, **GREEDY)
        assert old["output"][0] != new["output"][0] == second.generate("one", **GREEDY).text
        with pytest.raises(NbkitError, match="have changed since"):
            load_in_context(*recipe)


def test_smollm2(tokenizer, tmp_path):
    adapter, text = save_adapter(reference.SMOL, tmp_path / "lora", spread=0.01), "The capital of France is Paris."
    merged = with_peft(reference.SMOL, adapter)
    foreign = edited(adapter, tmp_path / "foreign", base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    for backend, options in OPTIONS.items():
        with nbkit.load(reference.SMOL, **options) as llm:
            before, tuned = scores(llm, text), llm.with_adapter(adapter)
            assert gap(tuned, merged, tokenizer, text) < TOLERANCE[backend] < gap(llm, merged, tokenizer, text) / 10
            assert scores(llm, text) == before
            with pytest.raises(NbkitError, match="another model"):
                llm.with_adapter(foreign)
    with nbkit.load(nbkit.convert(reference.SMOL, "llama_cpp", "q8_0")) as quantized:
        assert gap(quantized.with_adapter(adapter), merged, tokenizer, text) < gap(quantized, merged, tokenizer, text)
