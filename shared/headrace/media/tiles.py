"""How a picture becomes tiles and tokens. The gateway counts tokens by these rules, and the worker cuts tiles."""

from PIL import Image, ImageOps

from headrace.messages import VisionConfig

Grid = tuple[int, int]  # rows and columns of tiles, before the one that shows the whole picture
WHOLE: Grid = (0, 0)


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
