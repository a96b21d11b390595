"""Long texts and special tokens with a language model as the embedder, and on servers that state no limit."""

import struct

import numpy as np
import pytest
import torch
import transformers

import nbkit
from tests.support.embedding import cosines
from tests.support.http_stand_ins import StandIn
from tests.support.real_servers import llama_server_for, ollama_for

WORDS = ["cat", "dog", "snow"]
SPECIAL = ["one </s> two", "one</s>two <s> see", "</s>", "<b>one</b> [x] </s></s>\nsee</s>"]


@pytest.fixture(scope="module")
def last_state(tiny_folder):
    model = transformers.AutoModel.from_pretrained(tiny_folder)

    def of(ids):
        with torch.no_grad():
            state = model(torch.tensor([ids]))[0][0, -1].numpy()
        return state / np.linalg.norm(state)

    return of


@pytest.fixture(scope="module", params=["transformers", "converted", "gguf", "llama-server"])
def embedder(request, tiny_folder, tiny_gguf, tmp_path_factory):
    if request.param == "llama-server":
        flags = ("-m", tiny_gguf, "--embeddings", "--pooling", "last")
        with (
            llama_server_for(tmp_path_factory.mktemp("server"), *flags) as url,
            nbkit.load(url, task="embed", n_ctx=32) as model,
        ):
            yield model
        return
    options = {"backend": "llama_cpp", "quant": "f32"} if request.param == "converted" else {}
    with nbkit.load(tiny_gguf if request.param == "gguf" else tiny_folder, task="embed", n_ctx=32, **options) as model:
        yield model


def test_each_window_has_the_start_token_and_the_prefix(embedder, tiny_tokenizer, last_state):
    text = "one two thread the sun bee see " * 10
    head, ids = tiny_tokenizer.encode("the fee"), tiny_tokenizer.encode("the fee " + text)
    parts = [ids[at : at + 32 - len(head)] for at in range(len(head), len(ids), 32 - len(head))]
    expected = np.average([last_state(head + part) for part in parts], axis=0, weights=list(map(len, parts)))
    assert cosines(embedder.embed(text, prefix="the fee "), expected[None]) > 0.999


def test_long_token_ids_are_split_too(embedder, last_state):
    body = list(range(260, 300))
    expected = 31 * last_state([1, *body[:31]]) + 9 * last_state([1, *body[31:]])
    assert cosines(embedder.embed([1, *body]), expected[None]) > 0.999


def test_a_special_tokens_spelling_gives_one_vector(embedder, tiny_tokenizer, last_state):
    expected = np.stack([last_state(tiny_tokenizer.encode(text)) for text in SPECIAL])
    assert cosines(embedder.embed(SPECIAL), expected).min() > 0.999


def test_ollama_reads_a_long_text_by_halves(tiny_gguf, tiny_tokenizer, last_state, tmp_path):
    gguf = tmp_path / "pooling.gguf"
    gguf.write_bytes(with_last_token_pooling(tiny_gguf.read_bytes()))
    halves = ["one two see " * 7 + "sun", "the bee set " * 6 + "the bee set"]
    with ollama_for(tmp_path, gguf) as url, nbkit.load(url, task="embed", n_ctx=32) as embedder:
        whole = embedder.embed([text := " ".join(halves), "one"])
        ids = [tiny_tokenizer.encode(halves[0]), tiny_tokenizer.encode(halves[1])]
        expected = np.average(list(map(last_state, ids)), axis=0, weights=[len(each) - 1 for each in ids])
        assert cosines(whole[:1], expected[None]) > 0.999
        assert whole.truncated == (False, False)
        with pytest.warns(UserWarning, match="Text 0 was truncated"):
            assert embedder.embed([text, "one"], truncate=True).truncated == (True, False)
        with pytest.raises(nbkit.NbkitError, match="misreads '</s>'"):
            embedder.embed(SPECIAL)


def with_last_token_pooling(data):
    """Ollama embeds only with a file that names a pooling. A filler keeps the tensors aligned."""
    key = b"llama.pooling_type"
    entries = (
        struct.pack("<Q", len(key))
        + key
        + struct.pack("<II", 4, 3)
        + struct.pack("<Q14sII", 14, b"general.filler", 4, 0)
    )
    (count,) = struct.unpack_from("<Q", data, 16)
    return data[:16] + struct.pack("<Q", count + 2) + entries + data[24:]


class Bag(StandIn):
    """A vector counts `WORDS`, and the other words, among the first 300. It cuts or refuses a longer text."""

    def __init__(self, refusal=None):
        super().__init__()
        self.refusal = refusal

    def answer(self, method, path, body, handler):
        if path != "/v1/embeddings":
            return (200, {"data": [{"id": "m"}]}) if path == "/v1/models" else (404, {})
        texts = [text.split() for text in body["input"]]
        if self.refusal and max(map(len, texts)) > 300:
            return self.refusal[0], {"error": {"message": self.refusal[1]}}
        counts = [[words[:300].count(word) for word in WORDS] for words in texts]
        rows = [[*row, len(words[:300]) - sum(row)] for row, words in zip(counts, texts, strict=True)]
        usage = {"prompt_tokens": int(np.sum(rows))}
        return 200, {"data": [{"index": at, "embedding": row} for at, row in enumerate(rows)], "usage": usage}


@pytest.mark.parametrize(
    "refusal",
    [None, (400, "This model's maximum context length is 300 tokens"), (413, "Input validation error")],
    ids=["cuts", "as OpenAI", "as TEI"],
)
def test_an_unknown_server_reads_all_of_a_long_text(refusal):
    texts = ["cat", "cat " * 400 + "dog " * 200 + "snow " * 200, "dog " * 200]
    with Bag(refusal).serving() as url, nbkit.load(url, task="embed") as embedder:
        expected = np.array([[1, 0, 0, 0], [2, 1, 1, 0], [0, 1, 0, 0]])
        assert cosines(embedder.embed(texts), expected).min() > 0.999


def test_a_server_that_refuses_long_texts_is_sent_each_other_text_once():
    with (server := Bag((413, "Too large"))).serving() as url, nbkit.load(url, task="embed") as embedder:
        embedder.embed("cat " * 200)
        server.seen.clear()
        embedder.embed(texts := ["dog " * 250, "cat " * 100])
        assert [body["input"] for _, body, _ in server.seen] == [texts]


def test_another_refusal_is_passed_on():
    with Bag((400, "Your quota is spent")).serving() as url, nbkit.load(url, task="embed") as embedder:  # noqa: SIM117
        with pytest.raises(nbkit.NbkitError, match="quota is spent"):
            embedder.embed("cat " * 400)
