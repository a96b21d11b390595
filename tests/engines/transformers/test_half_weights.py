"""A 16-bit checkpoint on a CPU. Expected values are from transformers, with the same weights in float32."""

import json
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import nbkit
from nbkit.core import machine
from nbkit.engines.transformers import packed
from nbkit.engines.transformers.half_weights import HalfWeight
from nbkit.models.base import client_of
from nbkit.models.mapping.keys import model_digest
from tests.support import families, reference, tiny
from tests.support.adapters import TEXT, base_model, gap, save_adapter, scores, with_peft
from tests.support.halves import engine_of, narrowed

GREEDY = {"temperature": 0, "min_tokens": 6, "max_tokens": 6, "raw": True}
PACKS = torch.backends.cpu.get_cpu_capability().startswith("AVX")


@pytest.fixture(autouse=True)
def narrow_matrices_are_packed(monkeypatch):
    monkeypatch.setattr(packed, "COLUMN_BLOCK", 1)
    monkeypatch.setattr(packed, "_SLICE", 64 * 100)


def model_in(llm):
    return engine_of(llm)._loaded.model


def halves_in(llm):
    weights = model_in(llm).named_parameters()
    return {name for name, each in weights if isinstance(each, HalfWeight) and each.matrix.wide is None}


def assert_agrees(llm, model):
    for generation in [llm.generate(TEXT, **GREEDY), *llm.generate_batch(["one two", "the sun set see"], **GREEDY)]:
        ids = [*generation.prompt_ids, *reference.ids_of(generation)]
        assert reference.logprobs_of(generation) == pytest.approx(reference.logprobs(model, ids)[-6:], abs=1e-4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return narrowed(families.save("llama3", tmp_path_factory.mktemp("half"), tie_word_embeddings=True))


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "gemma4", "gpt_oss", "deepseek_v3", "granite_hybrid"])
def test_a_family_gives_float32_numbers(family, tmp_path):
    narrowed(families.save(family, tmp_path))
    with nbkit.load(tmp_path) as llm:
        assert_agrees(llm, families.auto_class(family).from_pretrained(tmp_path, dtype=torch.float32))
        assert bool(halves_in(llm)) == PACKS


@pytest.mark.parametrize("kind", ["dropout", "recurrent"])
def test_float16_and_code_that_reads_weights_itself(kind, tmp_path):
    folder = narrowed(tiny.saved_model(kind, tmp_path / kind), torch.float16)
    with nbkit.load(folder) as llm:
        assert_agrees(llm, base_model(folder))


def test_it_is_the_same_model_as_in_float32_from_less_memory(base):
    with nbkit.load(base) as llm, nbkit.load(base, dtype="float32") as wide:
        assert not halves_in(wide)
        assert llm.info == wide.info
        assert model_digest(client_of(llm)) == model_digest(client_of(wide))
        assert llm.lens(TEXT).logprobs == pytest.approx(wide.lens(TEXT).logprobs, abs=1e-4)
        assert llm.attention(TEXT).weights == pytest.approx(wide.attention(TEXT).weights, abs=1e-3)
        assert scores(llm.without_heads([(0, 1)])) == pytest.approx(scores(wide.without_heads([(0, 1)])), abs=1e-4)
        matrices = sum(each.numel() for each in model_in(wide).parameters() if each.ndim == 2)
        saved = client_of(wide).engine_runner().weight_bytes - client_of(llm).engine_runner().weight_bytes
        assert saved == 2 * matrices * PACKS


@pytest.mark.parametrize("block", [48, 512])
def test_the_memory_check_counts_what_is_held(base, block, monkeypatch):
    monkeypatch.setattr(packed, "COLUMN_BLOCK", block)
    with nbkit.load(base, n_ctx=16) as llm:
        needed = client_of(llm).engine_runner().weight_bytes + 16 * 2 * 2 * 2 * 16 * 4
    monkeypatch.setattr(machine, "available_memory", lambda: needed)
    nbkit.load(base, n_ctx=16).close()
    monkeypatch.setattr(machine, "available_memory", lambda: needed - 1)
    with pytest.raises(nbkit.NbkitError, match="needs about"):
        nbkit.load(base, n_ctx=16)
    monkeypatch.setattr(machine, "available_memory", lambda: needed + 10**9)
    with machine.beside_draft(10**9):
        nbkit.load(base, n_ctx=16).close()


@pytest.mark.parametrize(("dtype", "helps"), [(None, not PACKS), ("float32", True), ("float16", False)])
def test_bfloat16_is_advised_only_if_it_would_take_less(base, dtype, helps, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 0)
    with pytest.raises(nbkit.NbkitError, match=f"or use {'dtype bfloat16' if helps else 'a quant'}"):
        nbkit.load(base, dtype=dtype)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["embed_tokens"]] if PACKS else [])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_dora_is_refused_if_its_float32_matrices_would_not_fit(base, targets, tmp_path, monkeypatch):
    needed = sum(each.nbytes for name, each in base_model(base).named_parameters() if name.split(".")[-2] in targets)
    adapter = save_adapter(base, tmp_path, use_dora=True, target_modules=targets)
    with nbkit.load(base) as llm, nbkit.load(base, dtype="float32") as wide:
        monkeypatch.setattr(machine, "available_memory", lambda: needed - 1)
        with pytest.raises(nbkit.NbkitError, match=r"DoRA, which needs a float32 copy.*is free"):
            llm.with_adapter(adapter)
        expected = scores(wide.with_adapter(adapter))
        monkeypatch.setattr(machine, "available_memory", lambda: needed)
        assert scores(llm.with_adapter(adapter)) == pytest.approx(expected, abs=1e-4)


def test_float32_weights_stay_so_whatever_the_config_says(tmp_path):
    path = families.save("llama3", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    with nbkit.load(tmp_path) as llm:
        assert not halves_in(llm)
        assert_agrees(llm, base_model(tmp_path))


def test_matrices_beyond_the_range_of_float16_or_in_float32_keep_their_values(tmp_path):
    names = [f"model.layers.0.{name}_proj.weight" for name in ("self_attn.v", "self_attn.o", "mlp.down")]

    def change(tensors):
        tensors[names[0]] *= 2.0**20
        tensors[names[1]] *= 2.0**-20
        tensors[names[2]] = tensors[names[2]].float() * 1.001

    narrowed(families.save("llama3", tmp_path), change=change)
    with nbkit.load(tmp_path) as llm:
        assert [name in halves_in(llm) for name in names] == [PACKS, PACKS, False]
        assert_agrees(llm, base_model(tmp_path))


@pytest.mark.parametrize("power", [-40, 0, 40] if PACKS else [])
def test_packing_is_exact_over_31_binary_orders(power):
    values = torch.linspace(1, 1.99, 256)[:, None] * 2.0 ** torch.arange(power - 31, power + 1)
    stored = values.bfloat16()
    with ThreadPoolExecutor(2) as pool:
        matrix = packed.Packed(stored, packed.largest_in(stored), pool).finish()
    assert torch.equal(matrix.linear(torch.eye(32)).T, stored.float())
    assert torch.equal(matrix.values(), stored.float())


def test_a_weight_that_is_not_finite_is_not_hidden(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    narrowed(families.save("llama3", tmp_path), change=lambda tensors: tensors[name][0].fill_(torch.inf))
    with nbkit.load(tmp_path) as llm:
        assert not model_in(llm)(torch.tensor([[5]])).logits.isfinite().any()


def test_a_full_disk_leaves_a_tied_table_in_memory(base, monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with nbkit.load(base) as llm:
        assert_agrees(llm, base_model(base))


def test_closing_frees_the_weights(base):
    with nbkit.load(base) as llm:
        llm.generate(TEXT, **GREEDY)
        held = [weakref.ref(getattr(each, "matrix", each)) for each in model_in(llm).parameters()]
    assert all(each() is None for each in held)


def test_models_may_be_loaded_from_several_threads_at_once(base):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(nbkit.load, [base] * 3))
    for llm in models:
        with llm:
            assert bool(halves_in(llm)) == PACKS
            assert_agrees(llm, base_model(base))


def test_the_checkpoint_may_be_overwritten_once_it_is_loaded(tmp_path):
    model = base_model(narrowed(families.save("llama3", tmp_path, tie_word_embeddings=True)))
    with nbkit.load(tmp_path) as llm:
        (tmp_path / "model.safetensors").write_bytes(b"")
        assert_agrees(llm, model)


@pytest.mark.parametrize(
    "lack", [(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256"), (torch.ops, "quantized", object())]
)
def test_a_torch_without_the_kernels_uses_float32(base, lack, monkeypatch):
    monkeypatch.setattr(*lack)
    with nbkit.load(base) as llm:
        assert not halves_in(llm)
        assert_agrees(llm, base_model(base))


def test_a_weight_that_is_changed_in_place_computes_with_its_new_values(base):
    model = base_model(base)
    with nbkit.load(base) as llm, torch.no_grad():
        for each in (model, model_in(llm)):
            each.model.layers[0].mlp.up_proj.weight[:8].mul_(3)
        assert_agrees(llm, model)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"rows": 8, "target_modules": ["q_proj"], "saving": {"save_embedding_layers": True}},
        {"rows": 8, "target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_adapters_leave_the_base_in_16_bits(settings, tied, tmp_path):
    folder = narrowed(families.save("llama3", tmp_path, tie_word_embeddings=tied))
    words = transformers.AutoTokenizer.from_pretrained(folder)
    settings, models = dict(settings), [base_model(folder), base_model(folder)]
    if rows := settings.pop("rows", 0):
        words.add_tokens([f"<new{row}>" for row in range(rows)])
        words.save_pretrained(tmp_path / "lora")
        for model in models:
            model.resize_token_embeddings(len(words), mean_resizing=False)
    adapter = save_adapter(models[0], tmp_path / "lora", **settings)
    with nbkit.load(folder) as llm:
        halves = halves_in(llm)
        assert_agrees(llm, base_model(folder))
        with llm.with_adapter(adapter) as tuned:
            assert gap(tuned, with_peft(models[1], adapter, merge=False), words) < 1e-3
        assert_agrees(llm, base_model(folder))
        assert halves_in(llm) == halves
