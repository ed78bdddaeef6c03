"""What a thousand times the jobs cost the web page's first screen, in Chromium.

python benchmarks/page.py
"""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from playwright.sync_api import sync_playwright

from benchmarks.listing import CASES, ROUNDS, SIZES, stop
from gpuce.testing.driver import Driver
from tests.support.browser import launch
from tests.support.service import serving

# `drawn` is the time from asking for the page until the frame that has both the cards and the queue.
STOPWATCH = """
window.drawn = new Promise((resolve) => {
  new MutationObserver(() => {
    if (document.querySelector(".device") && document.querySelector("#rows td")) {
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    }
  }).observe(document, { childList: true, subtree: true });
});
"""


def first_screen(page, url):
    page.goto(url)
    milliseconds = page.evaluate("drawn")
    page.goto("about:blank")  # Or it would go on asking while the other is timed.
    return milliseconds


def compare(browser, prepare):
    """Both queues are there at once and take turns, so that the machine's load falls on both alike."""
    with ExitStack() as stack:
        sites = []
        for size in SIZES:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp")
            )
            gpuce = Driver(Path(folder), {"GPUCE_PRETEND": "2"})
            stack.callback(stop, gpuce)
            prepare(gpuce, size)
            url = stack.enter_context(serving(gpuce))
            page = stack.enter_context(browser.new_context()).new_page()
            page.add_init_script(STOPWATCH)
            page.goto(url)
            page.get_by_label("Token").fill(gpuce("token", "create").stdout)
            page.keyboard.press("Enter")
            page.evaluate("drawn")
            assert sum(gpuce.json("daemon", "status")["jobs"].values()) == size
            sites.append((page, url))
        rounds = [[first_screen(*site) for site in sites] for _ in range(ROUNDS)]
    return map(median, zip(*rounds, strict=True))


def main():
    with sync_playwright() as driver:
        browser = launch(driver)
        results = {case: tuple(compare(browser, prepare)) for case, prepare in CASES.items()}
    print(f"{'':30}{SIZES[0]:13,}{SIZES[1]:13,}")
    for case, (few, many) in results.items():
        print(f"{case:30}{few:10.1f} ms{many:10.1f} ms{many / few:7.2f} times")


if __name__ == "__main__":
    main()
