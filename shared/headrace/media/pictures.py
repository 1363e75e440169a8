"""Decodes a picture as a person would see it: upright, in RGB, and on white where it is transparent."""

import io
import warnings
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.media import BadMedia, TooLarge

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some of Pillow's others run programs

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


def decode_picture(data: bytes, most_pixels: int | None = None) -> Image.Image:
    """Decode a picture, or the first frame of an animation. Raises BadMedia."""
    try:
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if most_pixels:
            check_pixels(*picture.size, most_pixels)
        picture.load()
        if picture.format == "PNG":
            _scale_clear_colour(picture, depth=data[24])
        with suppress(Exception):  # viewers also show a picture whose EXIF data is broken
            ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except BadMedia:
        raise
    except Image.DecompressionBombError:
        raise TooLarge("the picture has too many pixels", f"{most_pixels:,}", "--max-image-pixels") from None
    except UnidentifiedImageError:
        raise BadMedia("the file is damaged, or is not a PNG, JPEG, WebP, GIF or BMP picture") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadMedia(f"the picture is damaged: {str(error)[:100]}") from None


def check_pixels(width: int, height: int, most_pixels: int) -> None:
    if width * height > most_pixels:
        raise TooLarge(f"it has {width} by {height} pixels", f"{most_pixels:,} in all", "--max-image-pixels")


def _scale_clear_colour(picture: Image.Image, depth: int) -> None:
    """Scale a PNG's transparent colour to 8 bits. Pillow leaves it at the file's depth, and so never matches it."""
    if (colour := picture.info.get("transparency")) is None or picture.mode in ("1", "P") or depth == 8:
        return
    if isinstance(colour, tuple):
        picture.info["transparency"] = tuple(level >> 8 for level in colour)
    else:
        picture.info["transparency"] = min(round(colour * 255 / (2**depth - 1)), 255)


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        picture = picture.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
