"""The web page, in a real browser."""

import shutil

import pytest

from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support.metered import OFTEN
from tests.support.service import serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


@pytest.fixture(scope="module")
def browser():
    needs.programs("chromium")
    # No name resolves, so the browser can reach only the service.
    options = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=options)


@pytest.fixture
def token(gpuce):
    gpuce.configure(OFTEN)
    return gpuce("token", "create").stdout.strip()


@pytest.fixture
def page(browser, gpuce, token):
    """Afterwards it must have broken no rule of its policy, and have kept to the service and to headers."""
    urls, faults = [], []
    with serving(gpuce) as url, browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.goto(url)
        yield page
        assert faults == [] and context.cookies() == [] and page.evaluate("localStorage.length") == 0
        assert [one for one in urls if not one.removeprefix("blob:").startswith(url) or token in one] == []


def sign_in(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.insert_text(token)
    page.keyboard.press("Enter")


def tab_to(page, locator):
    expect(locator).to_be_visible()
    for _ in range(30):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {locator}")


def press(page, locator):
    tab_to(page, locator)
    page.keyboard.press("Enter")


def test_watching_and_cancelling_by_keyboard_on_a_phone(page, gpuce, token, standin):
    def fits():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.set_viewport_size({"width": 360, "height": 740})
    standin.occupy(7)
    script = 'echo "$0"; until [ -e gate ]; do sleep 0.1; done; printf "1%%\\r2%%\\n"; exec sleep 900'
    gpuce.submit("--gpus", 2, "--name", MARKUP, "--", "sh", "-c", script, MARKUP)
    gpuce.submit("--gpus", 8, "--name", "x" * 200, "--", "true")
    assert "alert(1)" not in page.request.get(page.url).text()

    sign_in(page, "gpuce_wrong")
    expect(page.get_by_role("alert")).to_contain_text("the token is unknown")
    sign_in(page, token)
    expect(page.locator(".device.allocated")).to_contain_text([f"job 1 {MARKUP}"] * 2)
    expect(page.locator(".device.busy")).to_contain_text("GPU 7")
    expect(page.locator("tbody tr").last).to_contain_text("needs 8")
    assert fits()

    tab_to(page, page.locator("#job-1"))
    standin.set(7, util=63)
    expect(page.locator(".device.busy")).to_contain_text("63%")
    page.keyboard.press("Enter")  # The refresh has not taken the focus.
    expect(page.locator("#stdout")).to_have_text(MARKUP)
    gpuce.write("gate", "")
    expect(page.locator("#stdout")).to_have_text(f"{MARKUP}\n2%")
    expect(page.get_by_role("img", name="mean load")).to_have_count(2)
    assert fits() and page.locator("main img, main script").count() == 0

    for answer in "Keep it", "Cancel the job":
        assert gpuce.show(1)["state"] == "running"
        press(page, page.get_by_role("button", name="Cancel job"))
        press(page, page.get_by_role("button", name=answer))
    expect(page.locator(".badge")).to_have_text("cancelled")
    assert gpuce.show(1)["state"] == "cancelled"

    gpuce("token", "revoke", gpuce.json("token", "list")[0]["id"])
    expect(page.get_by_label("Token")).to_be_visible()
    assert "alert(1)" not in page.content() and page.evaluate("sessionStorage.length") == 0


@pytest.mark.slow
def test_submitting_with_files_and_seeing_the_usage(page, gpuce, token):
    sign_in(page, token)
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Command").fill("tr a-z A-Z <'in #1' >out.txt; echo $GPUCE_GPU_COUNT >&2")
    page.get_by_label("GPUs").fill("3")
    page.get_by_label("Input files").set_input_files(gpuce.write("in #1", "hello"))
    page.get_by_label("Output files").fill("*.txt")
    page.get_by_label("Time limit").fill("soon")
    page.get_by_role("button", name="Submit job").click()
    expect(page.get_by_role("alert")).to_contain_text("time: ")
    page.get_by_label("Time limit").fill("1h")
    page.get_by_role("button", name="Submit job").click()
    expect(page.locator("#stderr")).to_have_text("3")
    with page.expect_download() as download:
        page.get_by_role("button", name="out.txt").click()
    assert download.value.path().read_text() == "HELLO"
    assert [job["name"] for job in gpuce.json("ls")] == ["tr"]

    page.get_by_role("link", name="Usage").click()
    page.get_by_role("link", name="All time").click()
    page.get_by_role("link", name="Model").click()
    page.reload()
    expect(page.locator("tbody td")).to_contain_text(["NVIDIA A100-SXM4-40GB", "1"])

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    eventually(lambda: page.evaluate("getComputedStyle(document.body).backgroundColor") != light)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0
