"""The picture of layers against checks. Healthy runs draw it too, and matplotlib would take half a second."""

from importlib.util import find_spec
from math import isnan, log
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from gradguard.message import percent
from gradguard.outputs.history import SMALLEST, History

WIDTH, ROW, LEAST_HEIGHT, TOP, BOTTOM = 572, 26, 230, 100, 100
LEGEND, BAR, BANNER = 130, 16, 50
"""Pixels, like the sizes above."""
# Light blues are healthy and dark oranges broken: they differ in lightness as well as in hue.
_HEALTHY, _BROKEN = ((217, 232, 245), (107, 174, 214)), ((233, 94, 13), (127, 39, 4))
_BANNERS = {
    "HEALTHY": ("Healthy", "#D9E8F5", "black"),
    "BROKEN": ("BROKEN: a gradient is wrong", "#B03A00", "white"),
    "PROBLEM": ("PROBLEM: see the Text tab", "#F0E442", "black"),
    "BLIND": ("BLIND: no verdict", "#555555", "white"),
}


def layers_against_steps(history: History, state: str) -> NDArray[np.uint8]:
    font, labels = _font(17), [shortened(row) for row in history.rows]
    left, right = 20 + round(max(map(font.getlength, labels))), WIDTH - LEGEND
    left, height = min(left, right - 100), max(LEAST_HEIGHT, ROW * len(labels))
    image = Image.new("RGB", (WIDTH, TOP + height + BOTTOM), "white")
    draw, bottom = ImageDraw.Draw(image), TOP + height

    def write(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x, y), text, "black", font, anchor)

    xs, ys = np.linspace(left, right, len(history.columns) + 1), np.linspace(TOP, bottom, len(labels) + 1)
    _hatch(image, (left, TOP, right, bottom))
    for x, next_x, column in zip(xs, xs[1:], history.columns, strict=False):
        for y, next_y, distance in zip(ys, ys[1:], column, strict=False):
            if not isnan(distance):
                draw.rectangle((x, y, next_x, next_y), _colour(_level(distance), history.threshold))
    draw.rectangle((left, TOP, right, bottom), outline="black")
    for label, y in zip(labels, (ys[:-1] + ys[1:]) / 2, strict=True):
        write(left - 8, y, label, "rm")
    for index in {round(tick) for tick in np.linspace(0, len(history.steps) - 1, 2 + (right - left) // 120)}:
        write((xs[index] + xs[index + 1]) / 2, bottom + 6, str(history.steps[index]), "ma")
    write((left + right) / 2, bottom + 32, "step of the check", "ma")

    bar = right + 14
    for y in range(height + 1):
        draw.line((bar, bottom - y, bar + BAR, bottom - y), _colour(y / height, history.threshold))
    for value, text in (
        (1e-9, "1e-7%"),
        (1e-6, "0.0001%"),
        (1, "100%"),
        (history.threshold, percent(history.threshold)),
    ):
        write(bar + BAR + 6, bottom - _level(value) * height, text, "lm")
    write(bar + BAR + 6, bottom - _level(history.threshold) * height + 20, "threshold", "lm")
    _hatch(image, (14, bottom + 68, 48, bottom + 86))
    write(56, bottom + 77, "not checked", "lm")
    draw.text((WIDTH / 2, (BANNER + TOP) / 2), "Distance from the true gradient", "black", _font(21), "mm")
    words, paper, ink = _BANNERS.get(state, ("", "white", "black"))
    draw.rectangle((0, 0, WIDTH, BANNER), paper)
    draw.text((WIDTH / 2, BANNER / 2), words, ink, _font(26), "mm")
    return np.asarray(image)


def shortened(text: str, width: int = 24) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-width // 2 :]}"


def _level(distance: float) -> float:
    """From 0 to 1, on a logarithmic scale."""
    return 1 - log(min(max(distance, SMALLEST), 1)) / log(SMALLEST)


def _colour(level: float, threshold: float) -> tuple[int, ...]:
    edge = _level(threshold)
    ends, share = (_HEALTHY, level / edge) if level < edge else (_BROKEN, (level - edge) / (1 - edge or 1))
    return tuple(round(light + share * (dark - light)) for light, dark in zip(*ends, strict=True))


def _hatch(image: Image.Image, box: tuple[int, int, int, int]) -> None:
    rows, columns = np.ogrid[: box[3] - box[1], : box[2] - box[0]]
    image.paste(Image.fromarray(np.where((rows + columns) % 8 < 2, 187, 255).astype(np.uint8)), box)


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """The font of the other pictures, found without importing matplotlib."""
    spec = find_spec("matplotlib")
    path = Path((spec and spec.origin) or "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), size) if path.is_file() else ImageFont.load_default(size)
