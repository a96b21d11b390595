"""Pictures for the vision tests: drawn here, or photographs that scikit-image ships."""

import io
from importlib.metadata import distribution

from PIL import ExifTags, Image, ImageDraw, ImageFont

_DATA = distribution("scikit-image").locate_file("skimage/data")
CAT = _DATA / "chelsea.png"  # Stefan van der Walt, CC0
COFFEE = _DATA / "coffee.png"  # Rachel Michetti, courtesy of Pikolo Espresso Bar, CC0
SCAN = _DATA / "page.png"


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def sideways(image, kind="PNG"):
    """The file that a camera held on its side would write."""
    return saved(image.transpose(Image.Transpose.ROTATE_90), kind, exif=tagged(6))


def written(lines, size=(640, 240), letters=36):
    """A page with each text at its place, and the corners of each text's ink."""
    page, font = Image.new("RGB", size, "white"), ImageFont.load_default(letters)
    draw = ImageDraw.Draw(page)
    for text, place in lines.items():
        draw.text(place, text, "black", font)
    return page, [draw.textbbox(place, text, font) for text, place in lines.items()]
