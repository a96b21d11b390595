"""OCR with rapidocr's models, and with the user's own."""

import sys
from importlib.metadata import distribution

import onnx
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError
from tests.support.photos import SCAN, sideways, written

LINES = {"Total due: $42.50": (40, 30), "Thank you": (300, 150)}


class TestOcr:
    @pytest.fixture(scope="class")
    @classmethod
    def ocr(cls):
        with nbkit.load(task="ocr") as model:
            yield model

    @pytest.fixture(scope="class")
    @classmethod
    def own(cls, tmp_path_factory):
        """rapidocr's detector, its reader with the list of characters taken out, and that list."""
        folder = distribution("rapidocr").locate_file("rapidocr/models")
        reader = onnx.load(next(folder.glob("*_rec_*.onnx")))
        characters = next(each.value for each in reader.metadata_props if each.key == "character").splitlines()
        del reader.metadata_props[:]
        onnx.save(reader, bare := tmp_path_factory.mktemp("ocr") / "my reader.onnx")
        return next(folder.glob("*_det_*.onnx")), bare, characters

    def test_it_reads_a_sideways_page_and_places_each_line_upright(self, ocr):
        page, inks = written(LINES)
        results = ocr.infer(sideways(page, "JPEG"))
        assert (results.text, results.image.size) == ("\n".join(LINES), page.size)
        for result, ink in zip(results, inks, strict=True):
            assert result.bbox.corners == pytest.approx(ink, abs=14)
            assert 0.9 < result.confidence <= 1

    def test_a_long_strip_is_placed_in_its_own_pixels(self, ocr):
        page, (ink,) = written({(text := "words at the far end of a banner"): (2400, 40)}, (4000, 200), letters=100)
        (result,) = ocr.infer(page)
        assert (result.text, result.bbox.corners) == (text, pytest.approx(ink, abs=40))

    def test_an_upside_down_line_is_read_too(self, ocr):
        page, _ = written(LINES)
        page.paste(page.crop((0, 120, 640, 240)).rotate(180), (0, 120))
        assert ocr.infer(page).text == "\n".join(LINES)

    def test_no_line_of_a_scan_is_turned_over(self, ocr):
        assert "found at the two extreme parts of the" in ocr.infer(SCAN).text

    def test_a_blank_gives_nothing(self, ocr, capfd):
        assert (len(results := ocr.infer(Image.new("RGB", (1, 1)))), results.text) == (0, "")
        assert capfd.readouterr() == ("", "")

    def test_own_models_and_dictionary(self, own, tmp_path):
        detector, reader, characters = own
        swapped = " \r\n".join(characters).translate(str.maketrans("ao", "oa"))
        (dictionary := tmp_path / "letters.txt").write_bytes(swapped.encode("utf-8-sig"))
        with nbkit.load(task="ocr", det_model=detector, rec_model=reader, dictionary=dictionary) as model:
            assert model.infer(written(LINES)[0]).text == "Tatol due: $42.50\nThonk yau"
            assert "my reader.onnx" in model.info.source

    def test_files_that_do_not_fit_are_refused(self, own, tmp_path):
        detector, reader, _ = own
        (short := tmp_path / "short.txt").write_text("a\nb\n")
        (empty := tmp_path / "empty.txt").touch()
        for options, message in [
            ({"rec_model": reader}, "Pass dictionary"),
            ({"rec_model": reader, "dictionary": short}, "has 2 characters"),
            ({"rec_model": reader, "dictionary": empty}, "no characters"),
            ({"rec_model": detector}, "not a PaddleOCR model that reads"),
            ({"det_model": reader}, "not a PaddleOCR model that finds"),
            ({"det_model": short}, "not a whole ONNX model"),
            ({"det_model": tmp_path / "gone.onnx"}, "no file"),
            ({"dictionary": tmp_path / "gone.txt"}, "Cannot read the dictionary"),
            ({"device": "mps"}, "no device mps"),
        ]:
            with pytest.raises(NbkitError, match=message):
                nbkit.load(task="ocr", **options)

    def test_without_rapidocr_it_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "rapidocr", None)
        with pytest.raises(NbkitError, match="%pip install rapidocr"):
            nbkit.load(task="ocr")
