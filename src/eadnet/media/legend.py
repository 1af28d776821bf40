"""Drawing the legend of an overlay's colors."""

from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from eadnet.model.colors import Color

LegendEntry = tuple[str, Color]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_UNICODE_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "DejaVuSans.ttf")
_MAX_NAME_LENGTH = 32
_BACKGROUND_COLOR, _TEXT_COLOR = (24, 24, 28), (240, 240, 240)


def draw_legend(entries: list[LegendEntry], size_hw: tuple[int, int]) -> Image.Image | None:
    """Return an RGB panel for the bottom left corner of an image, or None if it does not fit.

    `entries` are (class name, RGB color). The panel covers at most a quarter of the height, and
    ends with "+N more" if not all entries fit. Its sides are even, as 4:2:0 video requires.
    """
    if not entries:
        return None
    height, width = size_hw
    font_size = max(11, min(height // 48, width // 64, 256))
    tiles = [_draw_entry(name, color, font_size) for name, color in entries]
    row_height = tiles[0].height
    rows = _wrap_tiles(tiles, width - row_height)
    max_row_count = height // 4 // row_height
    if len(rows) > max_row_count > 0:
        rows = rows[:max_row_count]
        rows[-1].pop()
        rows[-1].append(
            _draw_entry(f"+{len(tiles) - sum(map(len, rows))} more", _BACKGROUND_COLOR, font_size)
        )
    if not max_row_count or width < 8 * font_size:
        return None
    panel_width = max(sum(tile.width for tile in row) for row in rows) + font_size // 2
    panel = Image.new(
        "RGB", (min(panel_width, width) // 2 * 2, len(rows) * row_height), _BACKGROUND_COLOR
    )
    for row_index, row in enumerate(rows):
        left = 0
        for tile in row:
            panel.paste(tile, (left, row_index * row_height))
            left += tile.width
    return panel


def _wrap_tiles(tiles: list[Image.Image], width: int) -> list[list[Image.Image]]:
    rows: list[list[Image.Image]] = []
    for tile in tiles:
        if not rows or sum(previous.width for previous in rows[-1]) + tile.width > width:
            rows.append([])
        rows[-1].append(tile)
    return rows


@lru_cache(maxsize=256)
def _draw_entry(name: str, color: Color, font_size: int) -> Image.Image:
    """Draw a color swatch and its name. Cached, because text takes as long as inference."""
    text = " ".join(name.split())[:_MAX_NAME_LENGTH]
    font, half_size = _load_font(font_size, text.isascii()), font_size // 2
    center_y = font_size * 7 // 8
    tile = Image.new(
        "RGB",
        (4 * half_size + int(font.getlength(text)) + half_size, 2 * center_y),
        _BACKGROUND_COLOR,
    )
    draw = ImageDraw.Draw(tile)
    draw.rounded_rectangle(
        (half_size, center_y - half_size, 3 * half_size, center_y + half_size),
        half_size // 2,
        color,
    )
    draw.text((3.7 * half_size, center_y), text, _TEXT_COLOR, font, anchor="lm")
    return tile


def _load_font(size: int, ascii_only: bool) -> Font:
    """Pillow's built-in font covers little beyond ASCII, so other text uses a system font."""
    for name in () if ascii_only else _UNICODE_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
