"""What is downloaded, when a cache is whole, and what is said when a model's files are not all there."""

import errno
import json
import re
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants, file_download, hf_hub_download, scan_cache_dir, snapshot_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nbkit
from nbkit import NbkitError
from nbkit.core.config import ModelConfig
from nbkit.engines import converting
from nbkit.engines.llamacpp import files
from nbkit.engines.llamacpp.spec import ready_file
from nbkit.engines.registry import source_for
from nbkit.sources import conversions, weights
from tests.support import reference, seeing, tiny, tiny_vision
from tests.support.hub import COMMIT, Hub, as_the_hub, files_of
from tests.support.kernel import Kernel

ENGINES = ["transformers", "llama_cpp", "mlx", "onnx"]
STRAY = ["all_results.json", "trainer_state.json", "eval_results.txt", "README.md", "train.py", "onnx/config.json"]
DUPLICATES = ["model.fp16.safetensors", "consolidated.safetensors", "pytorch_model.bin", "ema.safetensors"]
TEXT = "one two the sun set " * 6


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # it keeps its endpoint
    with as_the_hub({}, tmp_path / "hub") as stand_in:
        yield stand_in


@pytest.fixture
def offline(monkeypatch):
    return lambda on=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", on)


@pytest.fixture(scope="module")
def models(tiny_folder, tmp_path_factory):
    """A folder for each kind of model."""
    root = tmp_path_factory.mktemp("kinds")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).save_pretrained(
        root / "shards", max_shard_size="300KB"
    )
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(root / "bert")
    tokenizer.save_pretrained(root / "shards")
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.unk_token, None
    tokenizer.save_pretrained(root / "bert")
    parts = [modules.Transformer(str(root / "bert")), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
    SentenceTransformer(modules=parts, device="cpu").save(str(root / "embedder"), create_model_card=False)
    (root / "vlm").mkdir()
    seeing.saved_model("llava", root / "vlm")
    tiny_vision.saved("vit", root / "vit")
    return {"llm": tiny_folder, **{name: root / name for name in ("shards", "embedder", "vlm", "vit")}}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def cache(repo, *names):
    for name in names:
        hf_hub_download(repo, name)


def snapshot(repo):
    return source_for(repo, None, None, ModelConfig()).repo.snapshot()


def fetched(name, **options):
    return source_for(name, None, None, ModelConfig(**options)).folder


def assert_scores_as(llm, folder, tolerance):
    result = llm.generate([1, 270, 280], temperature=0, max_tokens=4)
    ids = result.prompt_ids + reference.ids_of(result)
    expected = reference.logprobs(transformers.AutoModelForCausalLM.from_pretrained(folder), ids)
    assert reference.logprobs_of(result) == pytest.approx(expected[2:], abs=tolerance)


def edit(path, **settings):
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))


@pytest.mark.parametrize("kind", ["llm", "shards", "embedder", "vlm", "vit"])
def test_from_an_empty_cache_only_the_models_own_files_are_asked_for(hub, models, kind):
    own = files_of(models[kind])
    others = [*STRAY, *DUPLICATES, "model-00001-of-00009.safetensors", "2_Dense/pytorch_model.bin"]
    hub.repos["org/m"] = {**dict.fromkeys(others, 404), **own}
    nbkit.load("org/m").close()
    assert {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path} == own.keys()
    hub.requests.clear()
    nbkit.load("org/m").close()
    assert hub.requests == []
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize("kind", ["llm", "shards", "embedder", "vlm", "vit"])
def test_any_file_that_goes_missing_is_named_offline_and_fetched_online(hub, models, offline, kind):
    hub.repos["org/m"] = own = files_of(models[kind])
    folder = fetched("org/m")
    for name in own:
        (folder / name).resolve().unlink()  # which leaves a dangling link
        if name != "tokenizer.model":
            offline()
            with pytest.raises(NbkitError, match=f"lacks {re.escape(name)}.*Unset HF_HUB_OFFLINE"):
                nbkit.load("org/m")
            offline(False)
        assert files_of(fetched("org/m")) == own


@pytest.mark.parametrize(
    ("name", "status", "cure"),
    [
        ("model.safetensors", 404, "mirror"),
        ("chat_template.jinja", 404, "mirror"),
        ("generation_config.json", 403, "sign in"),
        ("tokenizer.json", 401, "sign in"),
        ("tokenizer.model", 400, "again later"),
    ],
)
def test_a_failure_names_the_file_and_the_status_and_is_not_taken_for_a_whole_cache(
    hub, tiny_folder, name, status, cure
):
    own = files_of(tiny_folder)
    hub.repos["org/m"] = {**own, name: status}
    for _ in range(2):
        with pytest.raises(NbkitError, match=rf"{name} of org/m \(HTTP {status}\).*{cure}"):
            nbkit.load("org/m")
    hub.repos["org/m"] = own
    assert files_of(fetched("org/m")) == own


def test_a_vocabulary_that_tokenizer_json_repeats_may_be_missing_and_is_asked_for_once(hub, tiny_folder):
    hub.repos["org/m"] = {**files_of(tiny_folder), "vocab.json": 404, "special_tokens_map.json": 403}
    with nbkit.load("org/m") as llm:
        assert_scores_as(llm, tiny_folder, 1e-4)
    hub.requests.clear()
    fetched("org/m")
    assert hub.requests == []


def test_named_templates_come_along_and_code_only_when_trusted(hub, folder):
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    code = {"own.py": b"from .part import x", "part.py": b"x = 1", "words.txt": b"a"}
    hub.repos["org/m"] = {**files_of(folder), **code, "additional_chat_templates/tool_use.jinja": b"t", "run.py": 404}
    assert files_of(fetched("org/m")).keys() == {*files_of(folder), "additional_chat_templates/tool_use.jinja"}
    assert files_of(fetched("org/m", trust_remote_code=True)).keys() >= code.keys()
    (snapshot("org/m") / "part.py").resolve().unlink()
    hub.repos["org/m"]["part.py"] = 404
    with pytest.raises(NbkitError, match=r"part\.py of org/m \(HTTP 404"):
        fetched("org/m", trust_remote_code=True)


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_three_files_are_not_a_whole_chat_model(hub, tiny_folder, offline, backend):
    hub.repos["org/m"] = files_of(tiny_folder)
    cache("org/m", "config.json", "tokenizer.json", "model.safetensors")
    offline()
    with pytest.raises(NbkitError, match=r"lacks tokenizer_config\.json"):
        nbkit.load("org/m", backend=backend)
    offline(False)
    with nbkit.load("org/m", backend=backend) as llm:
        assert llm.generate("one", max_tokens=1).prompt == "<s>[user] one\n[assistant]"
    assert hub.downloaded.count("model.safetensors") == 1


def test_what_was_converted_from_part_of_a_snapshot_is_converted_again(hub, tiny_folder, offline):
    hub.repos["org/m"] = own = files_of(tiny_folder)
    cache("org/m", *(name for name in own if name != "chat_template.jinja"))
    offline()
    with pytest.raises(NbkitError, match=r"no chat_template\.jinja.*once with the network"):
        fetched("org/m")
    partial = conversions.entry_name(
        source_for("org/m", None, None, ModelConfig(chat_template=tiny.BOS_TEMPLATE)), "f32"
    )
    offline(False)
    assert conversions.entry_name(source_for("org/m", None, None, ModelConfig()), "f32") != partial


def test_an_embedder_that_transformers_cached_gives_sentence_transformers_vectors(hub, models, offline):
    hub.repos["org/m"] = files_of(models["embedder"])
    transformers.AutoModel.from_pretrained("org/m")
    transformers.AutoTokenizer.from_pretrained("org/m")
    offline()
    with pytest.raises(NbkitError, match=r"lacks modules\.json"):
        nbkit.load("org/m")
    offline(False)
    vector = SentenceTransformer(str(models["embedder"]), device="cpu").encode([TEXT], normalize_embeddings=True)
    with nbkit.load("org/m") as embedder:
        assert np.asarray(embedder.embed([TEXT])) == pytest.approx(vector, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "classes"),
    [
        ("llm", ["AutoTokenizer", "AutoModelForCausalLM"]),
        ("shards", ["AutoTokenizer", "AutoModelForCausalLM"]),
        ("vlm", ["AutoProcessor", "AutoModelForImageTextToText"]),
        ("vit", ["AutoImageProcessor", "AutoModelForImageClassification"]),
        *((kind, []) for kind in ("llm", "shards", "embedder", "vlm", "vit")),
    ],
)
def test_a_cache_that_another_program_filled_loads_offline(hub, models, offline, kind, classes):
    hub.repos["org/m"] = own = files_of(models[kind])
    for name in classes:
        getattr(transformers, name).from_pretrained("org/m")
    cache("org/m", *(() if classes else own))
    offline()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The cache")
        with nbkit.load("org/m") as model:
            assert model.info.revision == COMMIT


def test_what_hf_download_fetched_needs_no_hub(hub, tiny_folder):
    hub.repos["org/m"] = files_of(tiny_folder)
    snapshot_download("org/m")
    hub.requests.clear()
    fetched("org/m")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("shards", "model-00002-of-00002.safetensors"),
        ("shards", "model.safetensors.index.json"),
        ("llm", "model.safetensors"),
        ("llm", "config.json"),
        ("embedder", "1_Pooling/config.json"),
        ("embedder", "2_Dense/model.safetensors"),
        ("vlm", "processor_config.json"),
        ("vit", "preprocessor_config.json"),
    ],
)
def test_a_gap_shows_offline_without_a_listing(hub, models, offline, kind, name):
    hub.repos["org/m"] = own = files_of(models[kind])
    cache("org/m", *(own.keys() - {name}))
    offline()
    with pytest.raises(NbkitError, match=f"lacks .*{name}"):
        nbkit.load("org/m")


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_file_that_may_not_exist_is_not_missed_offline_if_the_whole_repository_was_fetched(
    hub, folder, offline, name
):
    (folder / name).unlink()
    hub.repos["org/whole"] = hub.repos["org/part"] = {**files_of(folder), ".gitattributes": b"*.bin binary"}
    cache("org/whole", *hub.repos["org/whole"])  # with no listing, as older releases of snapshot_download left it
    cache("org/part", *files_of(folder))
    offline()
    with nbkit.load("org/whole") as llm:
        assert llm.generate("one", max_tokens=1).tokens
    with pytest.raises(NbkitError, match=f"has no {name}"):
        nbkit.load("org/part")


def test_whisper_needs_its_features_and_its_generation_config(hub, offline):
    names = ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "generation_config.json"]
    config = transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).to_json_string().encode()
    own = {"config.json": config, "model.safetensors": safetensors.torch.save({}), **dict.fromkeys(names, b"{}")}
    hub.repos["org/m"] = own
    cache("org/m", "config.json", "model.safetensors", *names[:2])
    offline()
    with pytest.raises(NbkitError, match=r"lacks preprocessor_config\.json, generation_config\.json"):
        nbkit.load("org/m")
    offline(False)
    assert files_of(fetched("org/m")) == own


@pytest.mark.parametrize("history_kept", [True, False])
def test_a_gap_is_filled_from_the_cached_commit_while_the_hub_has_it(hub, tiny_folder, history_kept):
    hub.repos["org/m"] = old = files_of(tiny_folder)
    cache("org/m", "config.json", "model.safetensors")
    hub.push("org/m", new := {**old, "chat_template.jinja": b"new"})
    if not history_kept:
        hub.earlier.clear()
    assert files_of(fetched("org/m")) == (old if history_kept else new)


def test_an_onnx_folder_is_filled_without_its_stray_files(hub, tiny_folder, offline):
    own = {f"cpu/{name}": data for name, data in files_of(nbkit.convert(tiny_folder, "onnx")).items()}
    hub.repos["org/m"] = {**own, **{f"cpu/{name}": 404 for name in STRAY}}
    cache("org/m", "cpu/genai_config.json")
    offline()
    with pytest.raises(NbkitError, match=r"lacks .*cpu/tokenizer_config\.json.*cpu/model\.onnx"):
        nbkit.load("org/m")
    offline(False)
    with nbkit.load("org/m") as llm:
        assert llm.generate("one", max_tokens=1).prompt == "<s>[user] one\n[assistant]"
    hub.requests.clear()
    nbkit.load("org/m").close()
    assert hub.requests == []


def test_gemma_cpps_tokenizer_is_fetched_for_cached_weights(hub, gemma_weights):
    hub.repos["org/m"] = {"tokenizer.spm": b"t", "it.sbs": gemma_weights.read_bytes(), "README.md": 404}
    cache("org/m", "it.sbs")
    nbkit.load("org/m").close()
    assert hub.downloaded == ["it.sbs", "tokenizer.spm"]


DRAFTS = [f"{kind}-m-Q8_0.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark")]


@pytest.mark.parametrize(
    ("model", "projector", "others"),
    [
        ("m-Q4_K_M.gguf", "mmproj-m-F16.gguf", DRAFTS),
        ("m-mxfp4.gguf", "mmproj-F16.gguf", DRAFTS),
        ("m-MXFP4_MOE.gguf", "mmproj-m-BF16.gguf", ["m.imatrix.gguf"]),
        ("m-NVFP4.gguf", "mmproj-m-f16.gguf", []),
        ("m-Q4_K_M.gguf", "mmproj-model-f16.gguf", ["m-mtp-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf", "m-DFlash-Q8_0.gguf"]),
        ("m-MTP-Q4_K_M.gguf", "mmproj-F16.gguf", ["mtp-m-Q8_0.gguf", "m-MTP-eagle3-Q8_0.gguf"]),
        ("m-Q8_0.gguf", "mmproj-F16.gguf", ["old/mmproj-BF16.gguf", "m-QAT-Q4_0.gguf"]),
        ("Q8_0/m-Q8_0.gguf", "Q8_0/mmproj-F32.gguf", ["mmproj-F16.gguf"]),
        ("m-Q4_K_M-imatrix.gguf", "mmproj-F16.gguf", ["imatrix_m.gguf"]),
    ],
)
def test_the_model_and_its_projector_are_told_from_the_other_gguf_files(hub, model, projector, others):
    hub.repos["org/m"] = {name: name.encode() for name in (model, projector, *others)}
    cache("org/m", *others[:1])
    assert ready_file(source_for("org/m", None, None, ModelConfig()), None).read_text() == model
    assert hub.downloaded[len(others[:1]) :] == [projector, model]


def test_a_folders_draft_heads_do_not_hide_its_projector():
    assert files.projector_for("m-Q4_0.gguf", ["m-Q4_0.gguf", "mmproj-F16.gguf", *DRAFTS]) == "mmproj-F16.gguf"
    assert files.projector_for("m-Q4_0.gguf", ["m-Q4_0.gguf", "mmproj-F16.gguf", "other-Q4_0.gguf"]) is None


def test_draft_heads_alone_are_no_model(hub):
    hub.repos["org/m"] = dict.fromkeys(DRAFTS, b"no")
    with pytest.raises(NbkitError, match="no model, only a draft head"):
        nbkit.load("org/m")


def test_a_missing_gguf_shard_is_named_or_fetched(hub, offline, tmp_path):
    first, second = (f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2))
    hub.repos["org/m"] = {first: b"1", second: b"2"}
    cache("org/m", first)
    offline()
    for source in ("org/m", shutil.copytree(snapshot("org/m"), tmp_path / "copy")):
        with pytest.raises(NbkitError, match=f"lacks {second}"):
            nbkit.load(source)
    offline(False)
    assert ready_file(source_for("org/m", None, None, ModelConfig()), None).with_name(second).exists()


def test_a_quant_that_was_added_later_is_found(hub):
    hub.repos["org/m"] = {"m-Q8_0.gguf": b"8"}
    ready_file(source_for("org/m", None, None, ModelConfig()), None)
    hub.push("org/m", {"m-Q8_0.gguf": b"8", "m-Q4_0.gguf": b"4"})
    assert ready_file(source_for("org/m", None, None, ModelConfig()), "q4_0").read_text() == "4"


@pytest.fixture(scope="module")
def seeing_ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    seeing.saved_model("idefics3", folder)
    model = nbkit.convert(folder, "llama_cpp", "f32")
    projector = model.with_name(model.name.replace("-f32", "-mmproj-f32"))
    return {"m-F32.gguf": model.read_bytes(), "mmproj-m-F32.gguf": projector.read_bytes()}


def test_a_model_that_was_cached_without_its_projector_gets_it(hub, seeing_ggufs, offline):
    hub.repos["org/m"] = seeing_ggufs
    nbkit.load("org/m", task="generate").close()
    offline()
    with pytest.raises(NbkitError, match=r"lacks mmproj-m-F32\.gguf"):
        nbkit.load("org/m", task="vlm")
    with pytest.warns(UserWarning, match=r"text alone.*lacks mmproj-m-F32\.gguf"):
        nbkit.load("org/m").close()
    offline(False)
    with nbkit.load("org/m") as vlm:
        assert vlm.capabilities.images


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp", "mlx"])
def test_other_weights_in_a_folder_are_neither_loaded_nor_counted(folder, tiny_folder, backend):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in ("model.fp16.safetensors", "model.x.safetensors", "model-00001-of-00001.safetensors"):
        safetensors.torch.save_file({key: -value for key, value in tensors.items()}, folder / name)
    index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert weights.parameter_count(folder) == sum(tensor.numel() for tensor in tensors.values())
    with nbkit.load(folder, backend=backend, dtype="float32", device="cpu") as llm:
        assert_scores_as(llm, tiny_folder, 0.05)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("shards", "model-00002-of-00002.safetensors"),
        ("embedder", "modules.json"),
        ("embedder", "1_Pooling/config.json"),
        ("embedder", "2_Dense/model.safetensors"),
    ],
)
def test_a_half_copied_folder_is_refused(models, tmp_path, kind, name):
    (shutil.copytree(models[kind], tmp_path / "copy") / name).unlink()
    with pytest.raises(NbkitError, match=f"lacks {name}"):
        nbkit.load(tmp_path / "copy")


def test_an_embedder_that_reads_texts_as_messages_is_refused(tiny_folder, tmp_path):
    parts = [modules.Transformer(str(tiny_folder)), modules.Pooling(64, "lasttoken")]
    SentenceTransformer(modules=parts, device="cpu").save(str(tmp_path), create_model_card=False)
    with pytest.raises(NbkitError, match=r"chat template.*sentence-transformers library"):
        nbkit.load(tmp_path)


def test_a_dangling_link_in_a_folder_is_refused(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").symlink_to("../../blobs/0")
    with pytest.raises(NbkitError, match=r"chat_template\.jinja is a link to a file that is not there"):
        nbkit.load(folder)


def test_a_chat_model_without_its_template_is_not_taken_for_a_base_model(folder):
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("</s>", "<|im_end|>"))
    with pytest.raises(NbkitError, match=r"no chat template.*Copy chat_template\.jinja"):
        fetched(folder)
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(NbkitError, match=r"no chat template.*Copy tokenizer_config\.json"):
        nbkit.load(folder)
    assert fetched(folder, chat_template=tiny.BOS_TEMPLATE) == folder


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_converts_in_spite_of_its_stale_buffers(tokenizer, tmp_path, prefix):
    """As openai-community/gpt2 and distilgpt2 name them."""
    tokenizer.save_pretrained(tmp_path)
    tiny.random_model("dropout", tokenizer).save_pretrained(tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    tensors |= {"h.0.attn.bias": torch.ones(1, 1, 512, 512).tril(), "h.1.attn.masked_bias": torch.tensor(-1e4)}
    data = safetensors.torch.save({prefix + name: tensor for name, tensor in tensors.items()})
    (tmp_path / "model.safetensors").write_bytes(data)
    with nbkit.load(tmp_path, backend="llama_cpp", quant="f32") as llm:
        assert_scores_as(llm, tmp_path, 0.02)


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"peft_type": "IA3"}, "merge_and_unload"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "cannot be merged"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, "cannot be merged"),
    ],
)
def test_other_adapters_than_lora_are_refused_before_any_weights_are_fetched(hub, folder, settings, cure, with_base):
    if not with_base:
        (folder / "model.safetensors").unlink()
        (folder / "config.json").unlink()
    (folder / "adapter_config.json").write_text(json.dumps({**settings, "base_model_name_or_path": "org/base"}))
    safetensors.torch.save_file({"prompt_embeddings": torch.ones(4, 64)}, folder / "adapter_model.safetensors")
    hub.repos["org/m"] = files_of(folder)
    message = f"PEFT adapter .{settings['peft_type']}.*{cure}"
    for source in (folder, "org/m"):
        for options in [{}, {"task": "embed"}, *({"backend": name, "task": "generate"} for name in ENGINES)]:
            with pytest.raises(NbkitError, match=message):
                nbkit.load(source, **options)
    assert hub.downloaded == ["adapter_config.json"]


def test_a_merged_model_that_kept_its_adapters_config_loads(hub, tiny_folder):
    hub.repos["org/m"] = {**files_of(tiny_folder), "adapter_config.json": b'{"peft_type": "LORA"}'}
    cache("org/m", "adapter_config.json")
    assert files_of(fetched("org/m")) == files_of(tiny_folder)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EDQUOT, "Disk quota exceeded"),
        RuntimeError("Data processing error: I/O error: No space left on device (os error 28)"),
    ],
    ids=["full", "quota", "xet"],
)
def test_a_full_disk_is_not_blamed_on_the_hub(hub, tiny_folder, monkeypatch, error):
    def write(*_, **__):
        raise error

    hub.repos["org/m"] = files_of(tiny_folder)
    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(NbkitError, match=r"disk .* too full .*Free some space, or set HF_HOME"):
        nbkit.load("org/m")


def test_a_full_disk_is_not_blamed_on_the_converter(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(NbkitError, match=r"disk is full.*NBKIT_CACHE_DIR"):
        converting.run_module("timeit", ["raise OSError('4096 requested and 12 written')"], "Converting")


def test_in_a_kernel_each_fault_gets_one_message_and_the_next_model_answers(tiny_folder, tmp_path):
    own = files_of(tiny_folder)
    config = json.loads(own["config.json"])

    def configured(**settings):
        return {**own, "config.json": json.dumps({**config, **settings}).encode()}

    faults = {
        "org/gated": (own, "gated. Accept its terms"),
        "org/partial": ({**own, "model.safetensors": 404}, "model.safetensors of org/partial (HTTP 404)"),
        "org/cut": ({**own, "model.safetensors": own["model.safetensors"][:9000]}, "truncated"),
        "org/empty": ({"README.md": b"soon"}, "no config.json"),
        "org/headless": (configured(architectures=["LlamaModel"]), "not a causal language model"),
        "org/huge": (configured(num_hidden_layers=10**6), "is free"),
    }
    hub = Hub({"org/fine": {**own, "all_results.json": 404}, **{repo: fault[0] for repo, fault in faults.items()}})
    with hub.serving() as url, Kernel(env={"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}) as kernel:
        kernel.check("%load_ext nbkit")
        for repo, (_, cause) in {**faults, "org/nope": (None, "not found")}.items():
            cell = kernel.run(f"%model {repo}")
            said = cell.printed("stderr").strip().splitlines()
            assert not cell.ok
            assert (len(said), cell.reply["traceback"]) == (1, [])
            assert cause in said[0]
        kernel.check("%%generate org/fine -n 3 --min-tokens 3 -o out\none")
        assert kernel.value("len(out.tokens)") == 3


def test_a_merged_model_that_kept_its_adapter_s_config_loads(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with nbkit.load(folder) as llm:
        assert llm.score("one").logprob < 0


def test_an_index_of_other_shards_is_passed_over(hub, models):
    own = files_of(models["shards"])
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00009.safetensors"}}
    hub.repos["org/stale"] = {**own, "model.safetensors.index.json": json.dumps(index).encode()}
    with nbkit.load("org/stale", backend="mlx") as stale, nbkit.load(models["shards"]) as whole:
        assert stale.score(TEXT).logprob == pytest.approx(whole.score(TEXT).logprob, abs=0.01)


def test_a_file_that_the_repository_never_had_is_not_blamed_on_a_mirror(hub, models):
    hub.repos["org/part"] = {name: data for name, data in files_of(models["embedder"]).items() if "Pooling" not in name}
    with pytest.raises(NbkitError, match=r"lacks 1_Pooling/config\.json, which its own files name"):
        nbkit.load("org/part")


def test_an_onnx_graph_in_a_subfolder_is_fetched(hub):
    config = json.dumps({"model": {"decoder": {"filename": "decoder/model.onnx"}}}).encode()
    names = ["decoder/model.onnx", "decoder/model.onnx.data"]
    hub.repos["org/onnx"] = {
        "genai_config.json": config,
        **{name: name.encode() for name in [*names, "other/model.onnx"]},
    }
    source_for("org/onnx", None, None, ModelConfig()).fetch(["genai_config.json"])
    assert sorted(hub.downloaded) == [*names, "genai_config.json"]


def test_a_gguf_file_that_may_be_a_draft_head_is_offered_by_name(hub):
    hub.repos["org/gguf"] = {"M-Q8_0.gguf": b"a", "M-MTP-Q4_K_M.gguf": b"b"}
    with pytest.raises(NbkitError, match=r"q8_0, M-MTP-Q4_K_M\.gguf"):
        ready_file(source_for("org/gguf", None, None, ModelConfig()), "q4_k_m")
