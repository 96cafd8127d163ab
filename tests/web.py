"""Opens the example page in Chromium, lets it train, and draws digits on it.

usage: python3 tests/web.py MODULE.wasm
"""

import math
import pathlib
import re
import shutil
import sys

from playwright.sync_api import Route, expect, sync_playwright

PAGE = pathlib.Path(__file__).parent.parent / "examples" / "web"
STROKES = {
    "0": [(128 + 55 * math.sin(step / 5), 128 - 90 * math.cos(step / 5)) for step in range(33)],
    "2": [(85, 60), (115, 35), (150, 55), (150, 105), (90, 210), (190, 215)],
    "3": [(80, 45), (160, 40), (160, 80), (120, 120), (175, 150), (165, 205), (80, 215)],
    "7": [(80, 40), (180, 40), (100, 220)],
}


def serve(route: Route) -> None:
    name = route.request.url.rpartition("/")[2]
    route.fulfill(path=sys.argv[1] if name.endswith(".wasm") else PAGE / name)


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page()
    page.on("pageerror", lambda error: print(error.stack))
    page.route("**", serve)
    page.goto("http://127.0.0.1/index.html")
    expect(page.locator("#status")).to_contain_text(re.compile(r"Trained: 9[4-9]"), timeout=120_000)
    box = page.locator("#paper").bounding_box()
    for digit, stroke in STROKES.items():
        page.click("#clear")
        for at, (x, y) in enumerate(stroke):
            page.mouse.move(box["x"] + x, box["y"] + y)
            if at == 0:
                page.mouse.down()
        page.mouse.up()
        expect(page.locator("#digit")).to_have_text(digit)
    print(page.locator("#status").text_content(), "and so are the drawn ones")
