"""Every embedding engine against sentence-transformers."""

import json
import os
import subprocess
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nbkit
from nbkit.decoding.arrays import NumpyOps
from nbkit.engines.embedding.pooling import pool
from nbkit.engines.mlx.encoder import FAMILIES
from tests.support.embedding import LONG, MINILM, TEXTS, cosines
from tests.support.http_stand_ins import StandIn
from tests.support.real_servers import program
from tests.support.servers import free_port, serving

FLOORS = {
    "transformers": 0.9999,
    "mlx": 0.9999,
    "converted": 0.999,
    "gguf": 0.999,
    "llama-server": 0.999,
    "ollama": 0.999,
}
LIMITS = {"mlx": 24}  # it is slow on a CPU


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def minilm():
    with nbkit.load(MINILM) as model:
        yield model


def served(name, stack, folder):
    gguf, port = nbkit.convert(MINILM, "llama_cpp", "f16"), free_port()
    url = f"http://127.0.0.1:{port}"
    if name == "llama-server":
        command = [program(name), "-m", gguf, "--embeddings", "--host", "127.0.0.1", "--port", port, "-np", 1]
        stack.enter_context(serving(command, f"{url}/health", folder / "log"))
        return url
    env = {**os.environ, "HOME": str(folder), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(folder)}
    stack.enter_context(serving([program(name), "serve"], f"{url}/api/version", folder / "log", env=env))
    (folder / "Modelfile").write_text(f"FROM {gguf}")
    subprocess.run([program(name), "create", "minilm"], cwd=folder, env=env, check=True, capture_output=True)
    return url


@pytest.fixture(scope="module", params=FLOORS)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def embedder(engine, tmp_path_factory):
    with ExitStack() as stack:
        if engine in ("llama-server", "ollama"):
            model = nbkit.load(served(engine, stack, tmp_path_factory.mktemp(engine)), task="embed", n_ctx=256)
        elif engine == "gguf":
            model = nbkit.load(nbkit.convert(MINILM, "llama_cpp", "f16"), n_ctx=256)
        elif engine == "converted":
            model = nbkit.load(MINILM, backend="llama_cpp", quant="f16")
        else:
            model = nbkit.load(MINILM, backend=engine, n_ctx=LIMITS.get(engine))
        yield stack.enter_context(model)


class TestEveryEngine:
    def test_vectors_are_those_of_sentence_transformers(self, engine, embedder, reference):
        vectors = embedder.embed(TEXTS)
        assert (vectors.dtype, vectors.shape, embedder.dim) == (np.float32, (len(TEXTS), 384), 384)
        assert cosines(vectors, reference.encode(TEXTS)).min() >= FLOORS[engine]
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
        assert (vectors.texts, vectors.truncated, vectors.notes) == (tuple(TEXTS), (False,) * len(TEXTS), ())
        assert vectors.profile.prompt_tokens == sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))
        assert vectors.profile.stop_reason == "completed"
        assert cosines(embedder.embed(TEXTS, batch_size=1), vectors).min() > 0.99999

    def test_texts_that_differ_only_past_the_limit_are_reported(self, engine, embedder, reference, monkeypatch):
        monkeypatch.setattr(reference, "max_seq_length", limit := LIMITS.get(engine, 256))
        texts = ["Hi", LONG + "yes", LONG + "no"]
        with pytest.warns(UserWarning, match=f"Texts 1, 2 were truncated at the model's limit of {limit} tokens"):
            vectors = embedder.embed(texts, truncate=True)
        assert vectors.truncated == (False, True, True)
        assert cosines(vectors, reference.encode(texts)).min() >= FLOORS[engine]
        np.testing.assert_allclose(vectors[1], vectors[2], atol=1e-3)

    @pytest.mark.parametrize("prefix", ["", "a note: "])
    def test_all_of_a_long_text_counts(self, engine, embedder, reference, prefix):
        room = LIMITS.get(engine, 256) - len(reference.tokenizer(prefix)["input_ids"])
        windows = [["cat", "dog"] * room, ["bank", "loan"] * room, ["snow"] * (room // 3)]
        parts = [" ".join(words[:room]) for words in windows]  # each word is one token
        expected = np.average(reference.encode(parts, prompt=prefix), axis=0, weights=[room, room, room // 3])
        vectors = embedder.embed(["Hi", " ".join(parts)], prefix=prefix, batch_size=2)
        assert cosines(vectors, np.stack([reference.encode(prefix + "Hi"), expected])).min() >= FLOORS[engine]
        assert (vectors.truncated, vectors.notes) == ((False, False), ())
        assert np.linalg.norm(vectors[1]) == pytest.approx(1)

    def test_a_window_may_end_inside_a_word(self, engine, embedder, reference):
        text = "a " + "unaffable tokenization " * (LIMITS.get(engine, 256) // 3)
        body, room = reference.tokenizer(text, verbose=False)["input_ids"][1:-1], LIMITS.get(engine, 256) - 2
        parts = [body[:room], body[room:]]
        with torch.no_grad():
            features = [torch.tensor([[101, *part, 102]]) for part in parts]
            each = [reference({"input_ids": ids, "attention_mask": ids > 0})["sentence_embedding"] for ids in features]
        expected = np.average(torch.cat(each), axis=0, weights=list(map(len, parts)))
        assert cosines(embedder.embed(text), expected[None]) >= (0.99 if engine == "ollama" else FLOORS[engine])

    def test_a_special_tokens_spelling_is_read_as_sentence_transformers_reads_it(self, engine, embedder, reference):
        texts = [
            "one </s> two [sep] <|im_end|> [unused1]",
            "A title[SEP]an abstract",
            "[CLS] a [MASK] [PAD] [UNK] [SEP]",
        ]
        if engine == "ollama":
            with pytest.raises(nbkit.NbkitError, match="misreads"):
                embedder.embed(texts.pop())
            texts.pop()
        assert cosines(embedder.embed(texts), reference.encode(texts)).min() >= FLOORS[engine]

    def test_token_ids_and_raw_vectors(self, engine, embedder, reference):
        ids = reference.tokenizer(TEXTS[0])["input_ids"]
        if engine == "ollama":
            with pytest.raises(nbkit.NbkitError, match="not token ids"):
                embedder.embed([ids])
            with pytest.raises(nbkit.NbkitError, match="normalize=False cannot apply"):
                embedder.embed("Hi", normalize=False)
            return
        assert embedder.tokenize(TEXTS[0]) == ids
        raw = SentenceTransformer(modules=list(reference)[:2], device="cpu").encode([TEXTS[0], "Hi"])
        np.testing.assert_allclose(embedder.embed([ids, "Hi"], normalize=False), raw, atol=0.02)
        with pytest.raises(nbkit.NbkitError, match="token"):
            embedder.embed([[101, 30_522]])


def test_padding_has_no_part_in_a_pooling():
    states, counted = np.float32([[[1, 0], [0, 1], [9, 9]]]), np.array([[True, True, False]])
    expected = {
        "mean": [0.5, 0.5],
        "cls": [1, 0],
        "lasttoken": [0, 1],
        "max": [1, 1],
        "weightedmean": [1 / 3, 2 / 3],
        "mean_sqrt_len_tokens": [0.5**0.5] * 2,
    }
    for mode, vector in expected.items():
        np.testing.assert_allclose(pool(states, counted, [mode], NumpyOps()), [vector], rtol=1e-6)


def tiny(family, folder, tokenizer):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    shape |= {"t5": {"d_ff": 64, "d_kv": 16}, "qwen3": {"num_key_value_heads": 2, "head_dim": 16}}.get(family, {})
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=66, initializer_range=0.2, **shape
    )
    kind = transformers.T5EncoderModel if family == "t5" else transformers.AutoModel
    torch.manual_seed(0)
    (kind(config) if family == "t5" else kind.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return modules.Transformer(str(folder), max_seq_length=48)


@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "mlx") for family in FAMILIES), *((f, "transformers") for f in (*FAMILIES, "t5"))],
)
@pytest.mark.filterwarnings("ignore:Text 6 was truncated")
def test_a_models_own_modules_are_followed(family, backend, reference, tmp_path):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=family != "bert")
    parts = [tiny(family, tmp_path / "bare", reference.tokenizer), pooling, modules.Dense(192, 16), modules.Normalize()]
    prompts = {"query": "ask: ", "document": "find this: "}
    made = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document", device="cpu")
    made.save(str(tmp_path / "whole"), create_model_card=False)
    with nbkit.load(tmp_path / "whole", backend=backend) as embedder:
        assert (embedder.dim, embedder.info.n_ctx, embedder.prefixes) == (16, 48, prompts)
        texts = [*TEXTS, LONG]
        np.testing.assert_allclose(embedder.embed(texts, truncate=True), made.encode(texts), atol=1e-4)
        room = 48 - len(reference.tokenizer(prompts["document"])["input_ids"])
        parts = ["cat " * room, "dog " * 5]
        mean = np.average(made.encode(parts), axis=0, weights=[room, 5])
        np.testing.assert_allclose(embedder.embed("".join(parts))[0], mean / np.linalg.norm(mean), atol=1e-4)
        np.testing.assert_allclose(embedder.embed(TEXTS[:2], prefix=""), made.encode(TEXTS[:2], prompt=""), atol=1e-4)
        expected = made.encode_document(TEXTS) @ made.encode_query("a cat")
        assert embedder.nearest("a cat", TEXTS, k=1).similarities == pytest.approx([expected.max()], abs=1e-4)


def test_older_pooling_files_and_unknown_modules(reference, tmp_path):
    tiny("xlm-roberta", tmp_path, reference.tokenizer)
    with nbkit.load(tmp_path) as bare, pytest.warns(UserWarning, match="limit of 64 tokens"):
        assert "states no pooling" in bare.embed(LONG, truncate=True).notes[1]
    names = ["Transformer", "Pooling"]
    listed = [
        {"name": name, "path": "1_Pooling" * at, "type": f"sentence_transformers.models.{name}"}
        for at, name in enumerate(names)
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    old = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(old))
    with nbkit.load(tmp_path) as embedder:
        expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
        np.testing.assert_allclose(embedder.embed(TEXTS, normalize=False), expected, atol=1e-4)
    (tmp_path / "modules.json").write_text(json.dumps([*listed, {"path": "2_Odd", "type": "some.Odd"}]))
    with pytest.raises(nbkit.NbkitError, match="Odd, which nbkit cannot run"):
        nbkit.load(tmp_path)


def test_a_language_model_gives_its_last_tokens_state(tiny_folder, tiny_gguf, tiny_tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    texts = ["one two thread", "the sun", "see"] * 12
    with torch.no_grad():
        expected = np.stack([model.model(**tiny_tokenizer(t, return_tensors="pt"))[0][0, -1] for t in texts])
    for source, options in ((model, {"tokenizer": tiny_tokenizer}), (tiny_folder, {}), (tiny_gguf, {})):
        with nbkit.load(source, task="embed", **options) as embedder:
            assert cosines(embedder.embed(texts, batch_size=64), expected).min() > 0.9999


def test_whatever_holds_texts_is_taken(minilm):
    vectors = minilm.embed(TEXTS[:2])
    for given in (pd.Series(TEXTS[:2], index=[7, 7]), np.array(TEXTS[:2]), iter(TEXTS[:2]), tuple(TEXTS[:2])):
        np.testing.assert_array_equal(minilm.embed(given), vectors)
    for given in (TEXTS[0], minilm.tokenize(TEXTS[0]), torch.tensor([minilm.tokenize(TEXTS[0])])):
        np.testing.assert_allclose(minilm.embed(given), vectors[:1], atol=1e-6)
    with pytest.raises(nbkit.NbkitError, match="vectors have no texts"):
        minilm.nearest("cat", vectors[:1])
    assert minilm.embed([]).shape == (0, 384)
    raw = minilm.embed("Hi", config=nbkit.EmbeddingConfig(normalize=False), batch_size=2)
    assert raw.config == nbkit.EmbeddingConfig(normalize=False, batch_size=2)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (pd.Series(["a", None]), {}, "Text 1 must be a string"),
        (pd.DataFrame({"text": ["a"]}), {}, "one of its columns"),
        ({"a", "b"}, {}, "texts must be"),
        (b"ab", {}, "texts must be"),
        (["a", "\ud800"], {}, "Text 1 has half a character"),
        (["a" * 4_000_001], {}, "limit is 4,000,000"),
        ([[101, -1]], {}, "token id of text 0"),
        ([[101]], {"prefix": "a"}, "Leave prefix out"),
        (["a"], {"prefix": LONG}, "no room for a text"),
        (pd.Series([101, 102]), {}, "Text 0 must be a string"),
        (["a"], {"batch_size": 0}, "batch_size must be"),
        (["a"], {"normalise": True}, "Did you mean normalize"),
    ],
)
def test_bad_input_is_refused(minilm, texts, options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        minilm.embed(texts, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_ctx": 513}, "ends at 512"),
        ({"n_batch": 8}, "has no n_batch"),
        ({"backend": "onnx", "task": "embed"}, "embed runs on transformers, llama_cpp, mlx, openai, vllm, not on onnx"),
        ({"backend": "vllm", "task": "embed"}, "URL of a running server"),
        ({"quant": "4bit"}, "mlx has no quant 4bit for the task embed"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        nbkit.load(MINILM, **options)


class Counting(StandIn):
    """A text's vector is its length and 1, and a token is a word. It answers in reverse order."""

    def __init__(self, **model):
        super().__init__()
        self.model, self.reply = {"id": "m", **model}, None

    def answer(self, method, path, body, handler):
        if path == "/tokenize":
            ids = [5] * len(body["prompt"].split())
            return 200, {"tokens": [1, *ids, 2] if body["add_special_tokens"] else ids}
        if path == "/v1/embeddings":
            data = [{"index": index, "embedding": [len(item), 1]} for index, item in enumerate(body["input"])]
            return 200, self.reply or {"data": data[::-1]}
        return (200, {"data": [self.model]}) if path == "/v1/models" else (404, {})


def test_an_unknown_server_leaves_truncation_unknown():
    with (server := Counting()).serving() as url, nbkit.load(url, task="embed") as embedder:
        vectors = embedder.embed(["ab", "abcd", [7, 8, 9]])
        assert vectors[:, 0] / vectors[:, 1] == pytest.approx([2, 4, 3])
        assert (vectors.truncated, vectors.profile.prompt_tokens) == ((None,) * 3, None)
        assert "does not say" in vectors.notes[0]
        for data in ([], [{"embedding": [1, 2, 3]}], [{"embedding": [[1, 2]]}], [{"embedding": [None, 1]}], "no"):
            server.reply = {"data": data}
            with pytest.raises(nbkit.NbkitError, match=r"one vector for each text|not finite"):
                embedder.embed("a")


def test_a_stand_in_for_vllm_is_sent_long_texts_cut():
    server = Counting(owned_by="vllm", max_model_len=16)
    with server.serving() as url, nbkit.load(url, task="embed", backend="vllm") as embedder:
        with pytest.warns(UserWarning, match="Text 0 was truncated"):
            embedder.embed(["a " * 20, "b"], truncate=True)
        assert [body["input"] for _, body, _ in server.seen[-2:]] == [["b"], [[1, *[5] * 14, 2]]]
