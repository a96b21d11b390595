"""The gemma_cpp backend, on a stand-in for its module."""

import itertools
import math
import struct

import numpy as np
import psutil
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError


def sbs_file(path, sizes, *, older=False):
    """A file with only the directory of blobs of these sizes, which older files have at their start."""
    directory = b"".join(name.encode().ljust(16, b"\0") for name in sizes)
    directory += b"".join(struct.pack("<QQ", 256, size) for size in sizes.values())
    header = b"SBS\n" + struct.pack("<IQ", len(sizes), len(directory) + (16 if older else 32))
    path.write_bytes(header + directory if older else b"SBS\n" + struct.pack("<IQ", 0, 65536) + directory + header)
    return path


class TestGemmaCpp:
    def test_it_streams_greedily_with_probabilities_by_default(self, gemma_weights):
        with nbkit.load(gemma_weights.parent) as llm:
            generation = llm.generate("short")
            filtered = llm.generate("short", accept=lambda token: token in (386, 107))
        assert (generation.text, generation.stop_reason, generation.end_token.id) == ("The sky", "eos", 107)
        assert (generation.tokens[0].logprob, generation.config.temperature) == (math.log(0.75), None)
        assert (generation.prompt.count("<start_of_turn>"), generation.profile.prompt_tokens) == (2, 10)
        assert (filtered.text, filtered.tokens[0].rank) == (" is is", 2)
        assert filtered.tokens[0].logprob == pytest.approx(math.log(0.25 / 447))

    def test_a_base_model_has_no_turns_and_ends_with_no_text(self, gemma_weights, tmp_path):
        with nbkit.load(sbs_file(tmp_path / "tiny-pt.sbs", {"tokenizer": 999})) as llm:
            answers = [llm.generate("short", temperature=value) for value in (0, 1)]
        assert [(each.prompt, each.text, each.stop_reason) for each in answers] == [("short", "The sky", "eos")] * 2

    def test_a_stray_byte_spoils_neither_the_next_character_nor_the_end(self, gemma_weights):
        script, asked = [*(128 + byte for byte in b"\xe7" + "🦊".encode() + b"\xe7"), 107], itertools.count()
        with nbkit.load(gemma_weights) as llm:
            answer = llm.generate("hi", accept=lambda token: token == script[next(asked) // 448])
        assert (answer.text, answer.stop_reason) == ("\ufffd🦊\ufffd", "eos")

    def test_an_abort_keeps_the_text_and_the_next_request_works(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            with pytest.raises(NbkitError, match=r"gemma\.cpp stopped.*Assertion failed"):
                llm.generate("crash")
            assert llm.last.text == "The sky"
            with pytest.raises(NbkitError, match="ZeroDivisionError"):
                llm.generate("short", accept=lambda token: 1 / 0)
            with pytest.raises(NbkitError, match="No token is left"):
                llm.generate("short", accept=lambda token: False)
            assert llm.generate("short").text == "The sky"

    def test_sampled_requests_gather_into_a_batch_and_leak_nothing(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            busy = llm.stream("hi", max_tokens=200, accept=lambda token: token == 384)
            next(busy)
            streams = [llm.stream("hi", temperature=1, max_tokens=30) for _ in range(4)]
            texts = {stream.result().text for stream in streams}
            assert (len(texts), gemma_weights.with_suffix(".log").read_text().split()) == (4, ["4"])
            assert llm.generate("short").confidence == pytest.approx(0.75)

    def test_each_batch_draws_anew(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            first, second = (llm.generate("hi", top_k=10**6, max_tokens=20).text for _ in range(2))
            garbled = llm.generate("🦊", top_k=2, max_tokens=30)
        assert first != second
        assert any("loses characters" in note for note in garbled.notes)

    def test_a_batch_has_no_more_prompts_than_tokens(self, gemma_weights, tmp_path):
        with nbkit.load(weights := sbs_file(tmp_path / "tiny-pt.sbs", {"tokenizer": 999})) as llm:
            busy = llm.stream("hi", max_tokens=50)
            next(busy)
            for stream in [llm.stream(prompt, temperature=1, max_tokens=2) for prompt in ("a", "a b") * 2]:
                stream.result()
        assert max(map(int, weights.with_suffix(".log").read_text().split())) in (2, 3)

    def test_a_bad_or_cancelled_request_does_not_hold_up_the_others(self, gemma_weights):
        with nbkit.load(gemma_weights) as llm:
            endless = llm.stream("hi", temperature=1, max_tokens=10**6)
            good, bad = (llm.stream(prompt, temperature=1, max_tokens=3) for prompt in ("ok", "a " * 9000))
            endless.close()
            assert (good.result().stop_reason, good.result().profile.generated_tokens) == ("length", None)
            with pytest.raises(NbkitError, match="9009 tokens"):
                list(bad)

    @pytest.mark.parametrize(("side", "older"), [(224, False), (448, True)])
    def test_an_image_reaches_paligemma_unchanged_and_no_later_prompt(self, gemma_weights, tmp_path, side, older):
        patches = (side // 14) ** 2
        sizes = (
            {"Bimg_pos_emb": 2 * patches, "Fimg_emb_bias": 4}
            if older
            else {"img_pos_emb": 4 * patches, "img_emb_bias": 4}
        )
        weights = sbs_file(tmp_path / f"pali-{side}.sbs", sizes, older=older)
        (tmp_path / "tokenizer.spm").touch()
        image = Image.fromarray(np.random.default_rng(0).integers(90, 140, (10, 30, 3), np.uint8))
        left = np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))[:, : side // 2]
        with nbkit.load(weights) as vlm:
            vlm.generate("hi", temperature=1, max_tokens=2)
            cut = vlm.generate("caption", images=Image.new("RGB", (1, 1)), max_tokens=3)
            children = psutil.Process().children()
            answer = vlm.generate("caption", images=image)
            assert psutil.Process().children() == children
            assert (cut.text, cut.stop_reason) == ("cap", "length")
            assert (answer.text, answer.stop_reason) == (f"caption\n{left.sum((0, 1)).tolist()}", "eos")
            assert vlm.generate("short").text == "The sky"
            with pytest.raises(NbkitError, match="one image"):
                vlm.generate("caption", images=[image, image])

    def test_gemma_3_takes_no_image(self, gemma_weights, tmp_path):
        sizes = {"tokenizer": 999, "img_pos_emb": 4 * 4096, "img_emb_bias": 4, "mm_embed_norm": 2}
        with nbkit.load(sbs_file(tmp_path / "m.sbs", sizes)) as llm, pytest.raises(NbkitError, match="takes no images"):
            llm.generate("caption", images=Image.new("RGB", (9, 9)))

    def test_the_tokenizer_in_the_weights_comes_first(self, gemma_weights, tmp_path):
        with pytest.raises(NbkitError, match="holds no tokenizer"):
            nbkit.load(sbs_file(tmp_path / "m.sbs", {"tokenizer": len("unavailable")}))
        (tmp_path / "tokenizer.spm").write_bytes(b"another model's")
        nbkit.load(sbs_file(tmp_path / "m.sbs", {"tokenizer": 999})).close()

    def test_closing_ends_the_child(self, gemma_weights):
        before = set(psutil.Process().children())
        with nbkit.load(gemma_weights):
            (child,) = set(psutil.Process().children()) - before
        assert not child.is_running()

    def test_bad_weights_are_explained(self, gemma_weights):
        (bad := gemma_weights.with_name("bad.bin")).write_bytes(b"junk")
        with pytest.raises(NbkitError, match="BlobStore"):
            nbkit.load(bad, backend="gemma_cpp")

    @pytest.mark.parametrize("older", [False, True])
    def test_weights_that_are_cut_short_are_explained(self, gemma_weights, tmp_path, older):
        weights = sbs_file(tmp_path / "m.sbs", {"tokenizer": 999}, older=older)
        weights.write_bytes(weights.read_bytes()[:-1])
        with pytest.raises(NbkitError, match="cut short"):
            nbkit.load(weights)


def test_a_gemma_module_that_cannot_load_says_why(tmp_path, monkeypatch):
    (tmp_path / "gemma.py").write_text("raise ImportError('libsentencepiece.so.0: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NbkitError, match="libsentencepiece"):
        nbkit.load(sbs_file(tmp_path / "m.sbs", {"tokenizer": 999}))


def test_a_missing_gemma_module_says_where_to_get_it(tmp_path):
    (tmp_path / "m.sbs").write_bytes(b"SBS\n")
    with pytest.raises(NbkitError, match=r"google/gemma\.cpp"):
        nbkit.load(tmp_path / "m.sbs")
