"""What is llama.cpp's own in looking inside: its callback, its KV cells, its graphs and its contexts."""

import re
from dataclasses import replace
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest
import torch
from PIL import Image

import nbkit
from nbkit.core.errors import InputError
from nbkit.decoding.captures import EMBEDDING
from nbkit.decoding.edits import Edit, Sweep
from nbkit.decoding.multimodal import tile_at
from nbkit.engines.llamacpp import native
from nbkit.engines.llamacpp.inside import hook, sites, switch, tensors
from nbkit.models.base import client_of
from nbkit.models.inside.activations import read_attention
from nbkit.models.inside.inspector import Inspector
from tests.support import seeing
from tests.support.agreement import CHUNK, GREEDY, pairs, prompt
from tests.support.inside import LONG, assert_close, check_patching, relative_error, steered
from tests.support.inside_reference import Reference
from tests.support.reference import logprobs_of

pytestmark = pytest.mark.usefixtures("quick_conversions")


def loaded(pair, quant="f32", **options):
    return nbkit.load(pair.folder, backend="llama_cpp", quant=quant, n_batch=CHUNK, **options)


def on_its_thread(llm, function):
    return client_of(llm).runner()._owner.call(lambda scheduler: function(scheduler.engine))


class TestCellsAndGraphs:
    pair = pairs("llama_cpp", ["gemma2"])

    @pytest.fixture(scope="class")
    @staticmethod
    def plain(pair):
        return Reference(pair.model)

    @pytest.mark.parametrize("options", [{}, {"n_seq_max": 4}, {"n_ubatch": 3}], ids=str)
    @pytest.mark.parametrize(("quant", "tolerance"), [("f32", 1e-3), ("f16", 0.02)])
    def test_attention_among_other_requests(self, pair, plain, options, quant, tolerance):
        """They take cells between the text's, and leave holes before them."""
        with loaded(pair, quant, **options) as llm:
            inspector = Inspector(client_of(llm))
            streams = [llm.stream(prompt(20, first), min_tokens=n, max_tokens=n) for first, n in [(1, 3), (2, 400)]]
            assert_close(llm.attention(LONG).weights, plain.run(LONG).attention, tolerance)
            for length in (60, 40, 50):  # as in the explorer, with the start from the cache
                llm.activations(LONG[: length - 5])
                last = read_attention(inspector, inspector.read(LONG[:length]), (0, 1), first=length - 1)
                assert_close(last, plain.run(LONG[:length]).attention[:, :, -1:], tolerance)
            for stream in streams:
                stream.result()

    @pytest.mark.parametrize("options", [{"n_seq_max": 6}, {"n_ubatch": 2}], ids=str)
    def test_a_step_of_variants_that_is_split_into_several_graphs(self, pair, plain, options):
        with loaded(pair, **options) as llm:
            variants = [steered(llm, plain, layer, strength) for layer in (0, 1) for strength in (-1.0, 0.0, 2.0)]
            counts = [12, 2, 12, 12, 4, 12]  # those that end early leave gaps in the sequences' numbers
            streams = [
                variant.stream(prompt(5), temperature=0, min_tokens=count, max_tokens=count)
                for (variant, _), count in zip(variants, counts, strict=True)
            ]
            for stream, (_, steering) in zip(streams, variants, strict=True):
                with plain.changed(steering) as model:
                    replace(pair, model=model).check_greedy(stream.result())

    def test_a_variant_right_after_a_graph_of_the_same_shape(self, pair, plain):
        variant, steering = steered(pair.llm, plain, 0)
        pair.llm.generate(prompt(1), min_tokens=12, max_tokens=12)
        with plain.changed(steering) as model:
            replace(pair, model=model).check_greedy(variant.generate(prompt(1), **GREEDY))

    def test_a_sweep_with_more_tokens_than_a_call_takes(self, pair, plain):
        check_patching(pair.llm, plain, 280, 2, "head", [0])

    @pytest.fixture
    def asked(self, monkeypatch):
        """The nodes that the callback of a model loaded from now on is asked about."""
        nodes = []
        counting = SimpleNamespace(from_address=lambda at: nodes.append(at) or tensors.Name.from_address(at))
        monkeypatch.setattr(hook, "Name", counting)
        return nodes

    def test_plain_decoding_is_without_the_callback(self, pair, plain, asked):
        with loaded(pair) as llm:
            clean = llm.generate(prompt(5), **GREEDY)
            assert not asked
            steered(llm, plain, 0)[0].generate(prompt(5), **GREEDY)
            llm.generate(prompt(6), min_tokens=10, max_tokens=10)
            assert asked
            asked.clear()
            assert logprobs_of(llm.generate(prompt(5), **GREEDY)) == logprobs_of(clean)
            assert not asked

    @pytest.mark.parametrize("quant", ["f32", "q8_0"])
    def test_control_vectors_take_over_from_the_callback_and_change_no_bit(self, pair, plain, asked, quant):
        with loaded(pair, quant) as llm:
            variant, greedy = steered(llm, plain, 1)[0], {"temperature": 0, "min_tokens": 12, "max_tokens": 12}
            llm.activations(prompt(3))
            asked.clear()
            first = variant.generate(prompt(5), **greedy)
            assert asked
            asked.clear()
            answers = [logprobs_of(each.generate(prompt(5), **greedy)) for each in (variant, llm, variant)]
            assert not asked
        assert logprobs_of(first) == answers[0] == answers[2] != answers[1]

    def test_an_error_in_the_callback_reaches_the_caller(self, pair, plain, monkeypatch):
        variant, _ = steered(pair.llm, plain, 0)

        def fail(*_):
            raise MemoryError("no room")

        with monkeypatch.context() as patch:
            patch.setattr(tensors, "_get", fail)
            for call in (pair.llm.lens, variant.generate):
                with pytest.raises(nbkit.NbkitError, match="no room"):
                    call(prompt(5))
        pair.check_greedy(pair.llm.generate(prompt(5), **GREEDY))
        assert relative_error(pair.llm.activations(LONG).residual, plain.run(LONG).stream) < 1e-3

    def test_no_extra_context_outlives_its_job(self, pair, plain, monkeypatch):
        alive, sizes, new_context = set(), [], native.new_context

        def counted(resources, model, params):
            alive.add(context := new_context(resources, model, params))
            sizes.append(llama_cpp.llama_n_ctx(context))
            resources.callback(alive.remove, context)
            return context

        monkeypatch.setattr(native, "new_context", counted)
        pair.llm.lens(LONG)
        check_patching(pair.llm, plain, 8, 3, "head")
        assert (on_its_thread(pair.llm, lambda _: len(alive)), set(sizes)) == (0, {256})

    def test_a_sweep_stops_within_a_call(self, pair):
        patch = Edit("stream", EMBEDDING, np.zeros((1, 8, 64), np.float32), np.eye(8, dtype=bool)[:, :, None])

        def batches(engine, patience):
            answers = iter([False] * patience)
            return len(list(engine.patched(Sweep(prompt(8), (), [patch]), lambda: next(answers, True))))

        assert on_its_thread(pair.llm, lambda engine: [batches(engine, 5), batches(engine, 10_000)]) == [0, 1]

    @pytest.mark.parametrize("name", [rb"unknown-\d+", rb"ffn_out-\d+", rb"sa_out-\d+"])
    def test_a_family_whose_stream_has_another_name_is_refused(self, pair, monkeypatch, name):
        monkeypatch.setattr(sites, "_STREAMS", [name])
        with loaded(pair) as llm:
            with pytest.raises(InputError, match=r"cannot find one residual stream.*gemma2"):
                llm.lens(LONG)
            pair.check_greedy(llm.generate(prompt(5), **GREEDY))

    def test_heads_that_are_not_found_are_refused_and_the_rest_works(self, pair, plain, monkeypatch):
        monkeypatch.setattr(sites, "_OUTPUT_PROJECTION", re.compile(b"unknown"))
        with loaded(pair) as llm:
            with pytest.raises(InputError, match=r"cannot find the heads' outputs of layer 1.*transformers"):
                llm.without_heads([(1, 0)])
            check_patching(llm, plain, 8, 3, "layer")

    def test_a_build_with_other_structures_is_refused(self, pair, monkeypatch):
        monkeypatch.setattr(switch, "_SEARCHED_WORDS", 4)
        with loaded(pair) as llm, pytest.raises(InputError, match="whose structures it does not know"):
            llm.lens(LONG)


@pytest.mark.heavy
def test_an_image_is_attended_to_and_steered(tmp_path):
    """transformers is given the projector's features, so that only the language models are compared."""
    model, processor = seeing.saved_model("idefics3", tmp_path)
    image, plain = Image.new("RGB", (512, 512), "red"), Reference(model)
    inputs = seeing.inputs_for(processor, [image, seeing.COLOUR], do_image_splitting=False)
    ids = inputs["input_ids"][0].tolist()
    is_text = np.array(ids) != model.config.image_token_id
    with nbkit.load(tmp_path, backend="llama_cpp", quant="f32") as vlm:
        for llm, steering in [(vlm, ()), steered(vlm, plain, 0)]:
            answer = llm.generate(seeing.COLOUR, images=image, detail="low", max_tokens=1)
            features = tile_at(Inspector(client_of(llm)).read(answer).ids, is_text.argmin()).features
            given = torch.tensor(features).view(1, -1, 64)
            with plain.model.model.connector.register_forward_hook(lambda *_, given=given: given):
                expected, count = plain.run(ids, steering, **inputs), len(ids)
            stream, weights = llm.activations(answer).residual[:, :count], llm.attention(answer).weights
            assert np.isnan(stream[:, ~is_text]).all()
            assert relative_error(stream[:, is_text], expected.stream[:, is_text]) < 1e-3
            assert_close(weights[..., :count, :count][:, :, is_text], expected.attention[:, :, is_text], 1e-3)
