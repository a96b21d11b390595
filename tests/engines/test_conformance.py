"""Every backend under the one suite: real engines and servers, and stand-ins where none can run."""

import re
from dataclasses import replace

import pytest

import nbkit
from nbkit.conformance import Suite
from nbkit.engines.registry import backends
from tests.support import http_stand_ins, real_servers
from tests.support import reference as expected
from tests.support.kernel import ROOT
from tests.support.lemonade import lemonade
from tests.support.reference import SMOL, logprobs_of

DECLARED = {label: each for entry in backends().values() for label, each in entry.declared().items()}


class Declared(Suite):
    """`label` is its row in the capability table, and `source` what a class fixture has set up."""

    source = SMOL
    options = {}  # noqa: RUF012

    def load(self):
        llm = nbkit.load(self.source, **{"backend": self.label.partition(":")[0], **self.options})
        declared = DECLARED[self.label]
        by_model = {
            kind: getattr(llm.capabilities, kind) for kind in ("images", "audio") if getattr(declared, kind) is None
        }
        assert llm.capabilities == replace(declared, **by_model)
        return llm


class Exact(Declared):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def matches_transformers(cls, answer, reference, tokenizer):
        """A fixture, since the last test closes the model."""
        ids, rows = expected.greedy(reference, tokenizer.encode(answer.prompt), 12)
        assert answer.text == tokenizer.decode(ids)
        assert logprobs_of(answer) == pytest.approx(rows.max(-1).values.tolist(), abs=cls.tolerance)


class InProcess(Declared):
    options = {"dtype": "float32", "n_ctx": 512, "n_batch": 4}  # noqa: RUF012


class TestTransformers(InProcess):
    label = "transformers"


class TestLlamaCpp(InProcess):
    label = "llama_cpp"


class TestMlx(InProcess):
    label = "mlx"


class TestOnnx(InProcess):
    label = "onnx"


class TestLlamaServer(Exact):
    label = "openai: llama-server"

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, llama_server):
        cls.source = llama_server
        return cls().load()


class TestOllama(Exact):
    label = "openai: Ollama"
    options = {"model": "smol", "n_ctx": real_servers.N_CTX}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, ollama):
        cls.source = ollama
        return cls().load()


class TestLemonade(Declared):
    label = "openai: Lemonade"

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        with lemonade(tmp_path_factory.mktemp("lemonade"), smol=nbkit.convert(SMOL, "llama_cpp", "f32")) as cls.source:
            yield cls().load()

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def matches_transformers(cls, answer, reference, tokenizer):
        """It does not show its prompt, so that is made here."""
        turn = [{"role": "user", "content": cls.prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        ids, rows = expected.greedy(reference, prompt, 12)
        assert answer.text == tokenizer.decode(ids)
        assert logprobs_of(answer) == pytest.approx(rows.max(-1).values.tolist(), abs=cls.tolerance)


class TestAnyOtherServer(Declared):
    label = "openai: any other"

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, llama_server):
        with http_stand_ins.Relay(llama_server).serving() as cls.source:
            yield cls().load()


@pytest.mark.vllm
class TestVllm(Exact):
    label = "vllm"
    options = {"dtype": "float32", "n_ctx": 512, "engine_args": {"enforce_eager": True}}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in real_servers.VLLM_ENV.items():
                patch.setenv(name, value)
            with cls().load() as model:
                yield model


class TestMindIEStandIn(Declared):
    label = "mindie"

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, llama_server, tmp_path_factory):
        server = http_stand_ins.MindIE(llama_server, tmp_path_factory.mktemp("mindie"))
        with server.both_ports() as (cls.source, management_url):
            cls.options = {**server.files, "engine_args": {"management_url": management_url}}
            yield cls().load()
        known = {"/v1/models", "/v1/config", "/v1/tokenizer", "/v1/chat/completions", "/v1/completions"}
        assert {path for path, _, _ in server.seen} == known


class TestGemmaCppStandIn(Declared):
    label = "gemma_cpp"

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, gemma_weights):
        cls.source = gemma_weights
        return cls().load()


class TestTheManualsPlugin(Suite):
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        folder, page = tmp_path_factory.mktemp("plugin"), (ROOT / "docs/plugins.md").read_text()
        code = re.search(r"```python\n(.*?)```", page, re.S)[1]
        # Slowed down, so that there is time to cancel it.
        (folder / "my_package.py").write_text(f"import time\n{code}            time.sleep(0.005)\n")
        (folder / "parrot-1.dist-info").mkdir()
        (folder / "parrot-1.dist-info/METADATA").write_text("Name: parrot\nVersion: 1")
        (folder / "parrot-1.dist-info/entry_points.txt").write_text("[nbkit.backends]\nparrot = my_package:Parrot")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            yield nbkit.load("any thing://", backend="parrot")


def test_every_declared_backend_is_under_the_suite():
    assert {kind.label for kind in globals().values() if hasattr(kind, "label")} == DECLARED.keys()
