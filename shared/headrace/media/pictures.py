"""Decodes a picture as a person would see it, and cuts it into the tiles that a model takes.

The gateway counts a picture's tokens by these rules, and the worker cuts its tiles by them.
"""

import io
import warnings
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.media import BadMedia, TooLarge
from headrace.messages import VisionConfig

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some of Pillow's others run programs

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower

Grid = tuple[int, int]  # rows and columns of tiles, before the one that shows the whole picture
WHOLE: Grid = (0, 0)


def decode_picture(data: bytes, most_pixels: int | None = None) -> Image.Image:
    """Decode a picture or an animation's first frame: upright, in RGB, white where transparent. Raises BadMedia."""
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


def grid_of(vision: VisionConfig, size: tuple[int, int], low_detail: bool) -> Grid:
    if low_detail or not vision.tiling or not vision.tiling.splits:
        return WHOLE
    width, height = _scaled(size, vision.tiling.longest)
    along = -(-max(width, height) // vision.side)
    if along == 1:
        return WHOLE
    stretched = along * vision.side / (width / height) if width >= height else along * vision.side * (width / height)
    across = max(-(-int(stretched) // vision.side), 1)
    return (across, along) if width >= height else (along, across)


def text_of(vision: VisionConfig, grid: Grid) -> str:
    """Return the text that replaces the chat template's placeholder for a picture."""
    if grid == WHOLE or not vision.tiling:
        return vision.whole
    rows, columns = (range(1, count + 1) for count in grid)
    lines = ("".join(vision.tiling.tile.format(row=row, column=column) for column in columns) for row in rows)
    return "\n".join(lines) + "\n\n" + vision.whole


def cut(vision: VisionConfig, picture: Image.Image, grid: Grid) -> list[Image.Image]:
    """Cut a picture into tiles, in token order. It resizes in the model's own steps, as each changes the pixels."""
    side, tiling = vision.side, vision.tiling
    if not tiling:
        return [ImageOps.pad(picture, (side, side), color="white") if side else picture]
    picture = picture.resize(_scaled(picture.size, tiling.longest), tiling.resample)
    rows, columns = grid
    if grid != WHOLE:
        picture = picture.resize((columns * side, rows * side), tiling.resample)
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    return [
        *(picture.crop((x, y, x + side, y + side)) for x, y in corners),
        picture.resize((side, side), tiling.resample),
    ]


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Scale a size so that its longer side is `longest`, and its other side is even."""
    ratio = size[0] / size[1]
    other = int(longest / ratio if ratio >= 1 else longest * ratio)
    other = max(other + other % 2, 1)
    return (longest, other) if ratio >= 1 else (other, longest)
