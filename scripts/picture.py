"""Takes a picture of a report with Chromium, as for the README.

.venv/bin/python scripts/picture.py report.html docs/report.png --until Timeline
"""

import argparse
import base64
import io
import os
import shutil
from pathlib import Path

from PIL import Image
from selenium import webdriver

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
_BOTTOM = """
const title = [...document.querySelectorAll("h3")].find(h3 => h3.textContent === arguments[0]);
return title ? title.parentElement.getBoundingClientRect().bottom + 12 : null;
"""


def chromium() -> webdriver.Chrome:
    """The one on PATH, with the driver on PATH, so that selenium downloads neither."""
    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (browser and driver):
        raise FileNotFoundError("Chromium is missing. Run: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def show(browser: webdriver.Chrome, page: Path, *, width: int = 1080, dark: bool = False) -> None:
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
    browser.get(page.resolve().as_uri())


def picture(browser: webdriver.Chrome, width: int, height: float, scale: float = 1) -> Image.Image:
    clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": scale}
    shot = browser.execute_cdp_cmd("Page.captureScreenshot", {"clip": clip, "captureBeyondViewport": True})
    return Image.open(io.BytesIO(base64.b64decode(shot["data"]))).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("page", type=Path, help="what ddpjobs report wrote")
    parser.add_argument("output", type=Path, help="the PNG file")
    parser.add_argument("--until", metavar="SECTION", help="the title of the last section to show (default: all)")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1080, help="width of the window, in CSS pixels (default: 1080)")
    parser.add_argument("--scale", type=float, default=1.5, help="image pixels for each CSS pixel (default: 1.5)")
    args = parser.parse_args()
    if not args.page.is_file():
        parser.error(f"{args.page} is not a file. Make it with: ddpjobs report RUN -o {args.page}")
    try:
        browser = chromium()
    except FileNotFoundError as error:
        parser.error(str(error))
    with browser:
        show(browser, args.page, width=args.width, dark=args.dark)
        script = _BOTTOM if args.until else "return document.documentElement.scrollHeight"
        if not (height := browser.execute_script(script, args.until)):
            parser.error(f"the page has no section {args.until!r}. Name one, such as Timeline.")
        image = picture(browser, args.width, height, args.scale)
    image.quantize(256, dither=Image.Dither.NONE).save(args.output, "PNG", optimize=True)


if __name__ == "__main__":
    main()
