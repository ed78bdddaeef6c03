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


def site(stack, prepare, size):
    """The address of a service with that many jobs, and a token for it."""
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuce-benchmark-", dir="/var/tmp"))
    gpuce = Driver(Path(folder), {"GPUCE_PRETEND": "2"})
    stack.callback(stop, gpuce)
    prepare(gpuce, size)
    token = gpuce("token", "create").stdout.strip()
    assert sum(gpuce.json("daemon", "status")["jobs"].values()) == size
    return stack.enter_context(serving(gpuce)), token


def signed_in(browser, url, token):
    page = browser.new_page()
    page.add_init_script(STOPWATCH)
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    page.evaluate("drawn")
    return page, url


def compare(prepare):
    """Both queues are there at once and take turns, so that the machine's load falls on both alike."""
    with ExitStack() as stack:
        sites = [site(stack, prepare, size) for size in SIZES]
        browser = launch(stack.enter_context(sync_playwright()))
        pages = [signed_in(browser, *one) for one in sites]
        rounds = [[first_screen(*one) for one in pages] for _ in range(ROUNDS)]
    return tuple(map(median, zip(*rounds, strict=True)))


def main():
    results = {case: compare(prepare) for case, prepare in CASES.items()}
    print(f"{'':30}{SIZES[0]:13,}{SIZES[1]:13,}")
    for case, (few, many) in results.items():
        print(f"{case:30}{few:10.1f} ms{many:10.1f} ms{many / few:7.2f} times")


if __name__ == "__main__":
    main()
