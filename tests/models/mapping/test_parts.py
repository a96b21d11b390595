import numpy as np
import pytest
from PIL import Image

from nbkit import NbkitError
from nbkit.core.placeholders import fill, fill_parts

RED, BLUE = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
VARIABLES = {"red": RED, "both": (RED, BLUE), "none": [], "empty": "", "n": 2, "small": np.zeros((2, 2))}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{n}} of {{red}}?", ["2 of ", RED, "?"]),
        ("{{red}}{{empty}}{{both}}", [RED, RED, BLUE]),
        ("{{both[1]}} {{none}} {{red.width}}", [BLUE, " [] 8"]),
        ("{{small}}", ["[[0. 0.]\n [0. 0.]]"]),
        ("{{empty}}", []),
    ],
)
def test_an_image_stays_an_object_at_its_place(template, expected):
    assert fill_parts(template, VARIABLES) == expected


@pytest.mark.parametrize("template", ["{{red}}", "{{both}}"])
def test_an_image_is_refused_where_only_text_can_go(template):
    with pytest.raises(NbkitError, match="is an image"):
        fill(template, VARIABLES)
