"""Run the demo and photograph its dashboard for the README.

python -m scripts.screenshot
"""

import io
import os
import shutil
from pathlib import Path

from PIL import Image

from examples import digits
from scripts.browser import CHART, dashboard

LOGS, WIDTH = "lightning_logs/screenshot", 1120
PANELS = [
    ("custom_scalars", CHART, 6, 222),
    ("images", "tf-image-loader img", 4, 360),
    ("text", "tf-markdown-view", 1, 575),
]
"""Each is a tab, the elements to wait for, and the height to keep."""


def main() -> None:
    os.chdir(Path(__file__).parent.parent)
    shutil.rmtree(LOGS, ignore_errors=True)
    digits.main(LOGS)
    picture, top = Image.new("RGB", (WIDTH, sum(panel[-1] for panel in PANELS)), "white"), 0
    with dashboard(LOGS) as board:
        for tab, selector, count, height in PANELS:
            board.show(tab, selector, count)
            if tab == "images":  # one row holds the broken run's three pictures
                board.page.get_by_label("Write a regex to filter runs").fill("broken")
                board.page.wait_for_timeout(1500)
            corner = min(
                (box["y"], box["x"]) for card in board.page.locator(_CARDS[tab]).all() if (box := card.bounding_box())
            )
            shot = board.page.screenshot(clip={"x": corner[1], "y": corner[0], "width": WIDTH, "height": height})
            picture.paste(Image.open(io.BytesIO(shot)), (0, top))
            top += height
    picture.quantize(256).save("docs/dashboard.png", optimize=True)


_CARDS = {"custom_scalars": CHART, "images": "tf-image-loader", "text": "tf-text-loader"}

if __name__ == "__main__":
    main()
