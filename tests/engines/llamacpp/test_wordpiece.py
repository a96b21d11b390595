"""A BERT model's GGUF file, alone and on the real servers, on text that their own tokenizers misread."""

import string
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

import nbkit
from nbkit.engines.llamacpp.wordpiece import WordPiece
from tests.support.embedding import MINILM, cosines
from tests.support.real_servers import llama_server_for, ollama_for

ENGINES = ["gguf", "llama-server", "ollama"]
TEXTS = [
    "오늘 날씨가 정말 좋네요",
    "がぎぐげご パンダ デジタル",
    "Ça va? Ångström, naïve İstanbul, Tiếng Việt",
    "cafe\u0301 de\u0301compose\u0301",
    "यह किताब बहुत अच्छी है",
    "مَرْحَبًا שָׁלוֹם สวัสดีครับ",
    "ΟΔΟΣ Йошкар-Ола ёлка",
    "I ❤️ you 👨‍👩‍👧 🙂🙂 東京",
    "a+b=c <x> $5 ^_^ `code` ~/|",
    "zero\u200bwidth soft\u00adhyphen\u00a0\x00▁end",
    "long " + "ab" * 60,
    "\u200b",
]
PUNCTUATED = ["It’s fine", "a — b", "今日は。", "one [SEP] two"]


@contextmanager
def opened(engine, gguf, folder):
    with ExitStack() as stack:
        if engine == "llama-server":
            gguf = stack.enter_context(llama_server_for(folder, "-m", gguf, "--embeddings"))
        elif engine == "ollama":
            gguf = stack.enter_context(ollama_for(folder, gguf))
        yield stack.enter_context(nbkit.load(gguf, task="embed", n_ctx=256))


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.mark.parametrize("engine", ENGINES)
def test_any_script_gets_the_models_own_vector(engine, reference, tmp_path):
    with opened(engine, nbkit.convert(MINILM, "llama_cpp", "f16"), tmp_path) as embedder:
        texts = TEXTS + PUNCTUATED * (engine != "ollama")
        assert cosines(embedder.embed(texts), reference.encode(texts)).min() >= 0.999
        long = [" ".join(TEXTS) * 3]
        with pytest.warns(UserWarning, match="truncated"):
            assert cosines(embedder.embed(long, truncate=True), reference.encode(long)) >= 0.999
        if engine == "ollama":
            for text, word in zip([*PUNCTUATED, "’ " + long[0]], ["’", "—", "。", r"\[SEP\]", "’"], strict=True):
                with pytest.raises(nbkit.NbkitError, match=f"misreads '{word}'.*llama-server"):
                    embedder.embed([*TEXTS[:3], text])


@pytest.fixture(scope="module")
def cased(reference, tmp_path_factory):
    """A random cased model, and its GGUF file. The converter takes only tokenizers that it knows, such as MiniLM's."""
    folder, vocab = tmp_path_factory.mktemp("cased"), reference.tokenizer.get_vocab()
    for at, word in enumerate([*string.ascii_uppercase, "Apple", "é", "##é", "##ü"]):
        vocab[word] = vocab.pop(f"[unused{at}]")
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(initializer_range=0.1, **shape)).save_pretrained(folder / "bare")
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder / "bare")
    SentenceTransformer(str(folder / "bare"), device="cpu").save(str(folder / "whole"), create_model_card=False)
    data, flag = nbkit.convert(folder / "whole", "llama_cpp", "f32").read_bytes(), b"normalizer.lowercase\x07\0\0\0"
    (folder / "cased.gguf").write_bytes(data.replace(flag + b"\1", flag + b"\0"))
    transformers.BertTokenizer(vocab=vocab, do_lower_case=False).save_pretrained(folder / "whole")
    return SentenceTransformer(str(folder / "whole"), device="cpu"), folder / "cased.gguf"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cased_model_keeps_its_capitals_and_accents(engine, cased, tmp_path):
    model, gguf = cased
    texts = ["café in zürich", "Apple sells an apple", *TEXTS]
    with opened(engine, gguf, tmp_path) as embedder:
        if engine == "ollama":
            with pytest.raises(nbkit.NbkitError, match="misreads 'Apple'"):
                embedder.embed(texts)
            texts = texts[:1]
        assert cosines(embedder.embed(texts), model.encode(texts)).min() >= 0.9999


@pytest.mark.parametrize("name", [MINILM, "google-bert/bert-base-cased"])
def test_a_vocabulary_alone_gives_the_models_own_ids(name):
    own = transformers.AutoTokenizer.from_pretrained(name)
    names = own.convert_ids_to_tokens(list(range(len(own))))
    pieces = [n if n in own.all_special_tokens else n[2:] if n.startswith("##") else f" {n}" for n in names]
    wordpiece = WordPiece(pieces, own.encode(""), {})

    @settings(deadline=None, derandomize=True)
    @given(st.text() | st.text("".join(TEXTS + PUNCTUATED)))
    def check(text):
        assert wordpiece.encode(text, True) == own.encode(text)
        assert own.encode(" ".join(wordpiece.words(own.encode(text)[1:-1]))) == own.encode(text)

    check()
