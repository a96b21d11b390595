"""Today's architectures on llama.cpp and ONNX Runtime, each converted to float32 by the engine's own converter."""

import pytest

import nbkit
from tests.support import families
from tests.support.agreement import GREEDY, Agrees, RescalesAlike, paired, pairs, prompt
from tests.support.families import FAMILIES, WINDOW
from tests.support.forking import forked_converters
from tests.support.inside import AgreesInside
from tests.support.inside_reference import Reference

NOT_ON_ONNX = {
    **dict.fromkeys(
        ["gemma3", "gemma3_vision", "gemma4", "gemma4_moe", "smollm3", "granite_hybrid"], "does not convert"
    ),
    **dict.fromkeys(["qwen3_moe", "olmo3", "glm4_moe", "deepseek_v3", "nemotron_h"], "not currently supported"),
}


@pytest.fixture(scope="module", autouse=True)
def _quick_conversions():
    with forked_converters():
        yield


def round_gelu(model):
    """On a CPU, llama.cpp's GELU is a table of 16-bit floats. Gemma 4's unscaled attention magnifies its error."""
    for module in model.modules():
        if "GELU" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, args: args[0].half().float())
            module.register_forward_hook(lambda _, __, output: output.half().float())


class TestLlamaCpp(Agrees, AgreesInside):
    pair = pairs("llama_cpp", FAMILIES)

    @pytest.fixture(scope="class")
    @staticmethod
    def plain(pair):
        reference = Reference(pair.model)
        if pair.model.config.model_type == "gemma4":
            round_gelu(reference.model)
        return reference


class TestOnnx(Agrees):
    pair = pairs("onnx", [family for family in FAMILIES if family not in NOT_ON_ONNX])


class TestLongRopeOnLlamaCpp(RescalesAlike):
    pair = pairs("llama_cpp", ["phi3_longrope"])


class TestLongRopeOnOnnx(RescalesAlike):
    pair = pairs("onnx", ["phi3_longrope"])


@pytest.mark.parametrize(("family", "cause"), NOT_ON_ONNX.items())
def test_onnx_refuses_the_other_families(family, cause, tmp_path):
    with pytest.raises(nbkit.NbkitError, match=f"{cause}.* Use .*backend"):
        nbkit.load(families.save(family, tmp_path), backend="onnx")


@pytest.mark.parametrize(
    ("family", "rope"),
    [("llama3", families.yarn()), ("qwen2", families.yarn(attention_factor=1.5))],
)
def test_onnx_refuses_scaling_that_its_builder_would_ignore(family, rope, tmp_path):
    with pytest.raises(nbkit.NbkitError, match=r"(?i)does not convert .*yarn scaling"):
        nbkit.load(families.save(family, tmp_path, rope_parameters=rope), backend="onnx")


def test_ministral_3_on_onnx_ends_where_its_queries_would_be_scaled(tmp_path):
    with nbkit.load(families.save("ministral3", tmp_path), backend="onnx") as llm:
        assert llm.info.n_ctx == families.yarn()["original_max_position_embeddings"]


def test_llama_cpp_follows_yarns_betas(tmp_path):
    pair = paired("llama_cpp", "qwen2", tmp_path, {"rope_parameters": families.yarn(beta_fast=4.0, beta_slow=2.0)})
    with pair.llm:
        pair.check_greedy(pair.llm.generate(prompt(80), **GREEDY))


@pytest.mark.parametrize("family", ["phi3", "phi3_longrope"])
def test_a_ready_made_gguf_states_its_own_window_and_boundary(family, tmp_path):
    pair = paired("llama_cpp", family, tmp_path)
    pair.llm.close()
    with nbkit.load(nbkit.convert(tmp_path, "llama_cpp", "f32")) as llm:
        pair.check_greedy(llm.generate(prompt(families.SHORT_CONTEXT - 3), **GREEDY))


def test_llama_cpp_stays_inside_a_window_that_it_cannot_slide(tmp_path):
    some = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    pair = paired("llama_cpp", "qwen3", tmp_path, some, n_ctx=WINDOW)
    with pair.llm:
        pair.check_greedy(pair.llm.generate(prompt(WINDOW - 6), **GREEDY))
    with pytest.raises(nbkit.NbkitError, match=f"ignores the sliding window.*n_ctx={WINDOW}"):
        nbkit.load(tmp_path, backend="llama_cpp", quant="f32")


def test_llama_cpp_refuses_a_yarn_gain_that_it_would_ignore(tmp_path):
    folder = families.save("qwen2", tmp_path, rope_parameters=families.yarn(attention_factor=1.5))
    with pytest.raises(nbkit.NbkitError, match="ignore the attention_factor"):
        nbkit.load(folder, backend="llama_cpp")
