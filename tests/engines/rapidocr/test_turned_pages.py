"""OCR of a page that lies on its side or upside down, with no EXIF tag to say so."""

import numpy as np
import pytest
from PIL import Image

import nbkit
from tests.support.photos import SCAN, written

LINES = {"Total due: $42.50": (40, 30), "paid": (500, 30), "6089": (40, 100), "Thank you": (300, 170)}


@pytest.fixture(scope="module")
def ocr():
    with nbkit.load(task="ocr") as model:
        yield model


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_text_is_in_reading_order_and_the_boxes_are_the_pictures(ocr, degrees):
    page, inks = written(LINES)
    results = ocr.infer(turned := page.rotate(degrees, expand=True))
    assert (results.text, results.rotation) == ("Total due: $42.50 paid\n6089\nThank you", degrees)
    assert (results.image, results[:2].text) == (turned, "Total due: $42.50 paid")
    for result, ink in zip(results, inks, strict=True):
        (mask := Image.new("1", page.size)).paste(1, tuple(np.int32(ink)))
        assert result.bbox.corners == pytest.approx(mask.rotate(degrees, expand=True).getbbox(), abs=14)


def test_a_real_scan_reads_the_same_on_its_side(ocr):
    scan = nbkit.open_image(SCAN)
    texts = {ocr.infer(scan.rotate(degrees, expand=True)).text for degrees in (0, 90)}
    assert [text.split("\n")[0] for text in texts] == ["Region-based segmentation"]
