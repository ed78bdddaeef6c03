"""The web page, in a real browser."""

import contextlib
import os
import re
import signal
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gpuce.home import Home
from gpuce.model.usage import HeldDevices, RunUsage
from gpuce.store.accounts.imported import add_records
from gpuce.testing.driver import eventually
from tests.support import needs
from tests.support import system as systems
from tests.support.browser import launch
from tests.support.hosts import StandinHosts
from tests.support.jobs import gated, host_folder, open_gate, states
from tests.support.metered import OFTEN
from tests.support.service import serving
from tests.support.site import bearing

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
PHONE = {"width": 360, "height": 740}
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.fixture(scope="module")
def browser():
    needs.programs("chromium")
    with playwright.sync_playwright() as driver:
        yield launch(driver)


@contextlib.contextmanager
def signed_in(browser, gpuce, view="/", **options):
    """Starts the service, and opens the page. `page.asked` has each request's method and path.

    Afterwards it must have broken no rule of its policy, and have kept to the service and to headers.
    """
    urls, faults, token = [], [], make_token(gpuce)
    with serving(gpuce) as url, browser.new_context(**options) as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.asked = []
        page.on("request", lambda one: urls.append(one.url))
        page.on("request", lambda one: page.asked.append(f"{one.method} {one.url.partition('/v1')[2]}"))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.goto(f"{url}/#{view}")
        sign_in(page, token)
        expect(page.locator("#user")).not_to_be_empty()
        yield page
        assert faults == [] and context.cookies() == [] and page.evaluate("localStorage.length") == 0
        assert [one for one in urls if not one.removeprefix("blob:").startswith(url) or token in one] == []


@pytest.fixture
def visit(browser, gpuce):
    with contextlib.ExitStack() as stack:
        yield lambda *view, **options: stack.enter_context(signed_in(browser, gpuce, *view, **options))


def make_token(gpuce, *options):
    return gpuce("token", "create", *options).stdout.strip()


def revoke_tokens(gpuce):
    gpuce("token", "revoke", *(token["id"] for token in gpuce.json("token", "list")))


def sign_in(page, token):
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.insert_text(token)
    page.keyboard.press("Enter")


def tab_to(page, locator):
    expect(locator).to_be_visible()
    for _ in range(60):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"the keyboard does not reach {locator}")


def press(page, locator):
    tab_to(page, locator)
    page.keyboard.press("Enter")


def go(page, view):
    page.evaluate("view => location.hash = view", view)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def column(page, title):
    return page.locator(f'td[data-label="{title}"]')


def find(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def fits(page):
    """Whether all of the page is within the screen's width, also what a scrolling box would hide."""
    return page.evaluate("""() => [...document.body.querySelectorAll("*")].every(
        (element) => element.getBoundingClientRect().right <= innerWidth)""")


def downloaded(page, locator):
    with page.expect_download() as download:
        locator.click()
    return download.value.path().read_text()


def uploaded(gpuce):
    """Unlike `glob`, `os.walk` passes over a folder that is deleted meanwhile."""
    return [name for _, _, names in os.walk(host_folder(gpuce) / "uploads") for name in names]


def test_watching_and_cancelling_by_keyboard_on_a_phone(visit, gpuce, standin):
    gpuce.configure(OFTEN)
    standin.occupy(7)
    script = 'echo "$0"; until [ -e gate ]; do sleep 0.1; done; printf "1%%\\r2%%\\n"; exec sleep 900'
    gpuce.submit("--gpus", 2, "--name", MARKUP, "--", "sh", "-c", script, MARKUP)
    gpuce.submit("--gpus", 8, "--name", "x" * 200, "--", "true")
    page = visit(viewport=PHONE)
    assert "alert(1)" not in page.request.get(page.url).text()
    expect(page.locator(".device.allocated")).to_contain_text([f"job 1 {MARKUP}"] * 2)
    expect(page.locator(".device.busy")).to_contain_text("GPU 7")
    expect(page.locator("tbody tr").last).to_contain_text("needs 8")
    assert fits(page)

    tab_to(page, page.locator("#job-1"))
    standin.set(7, util=63)
    expect(page.locator(".device.busy")).to_contain_text("63%")
    page.keyboard.press("Enter")  # The refresh has not taken the focus.
    expect(page.locator("#stdout")).to_have_text(MARKUP)
    open_gate(gpuce)
    expect(page.locator("#stdout")).to_have_text(f"{MARKUP}\n2%")
    expect(page.get_by_role("img", name="mean load")).to_have_count(2)
    assert fits(page) and page.locator("main img, main script").count() == 0

    for answer in "Keep it", "Cancel the job":
        assert gpuce.show(1)["state"] == "running"
        press(page, button(page, "Cancel job"))
        press(page, button(page, answer))
    expect(page.locator("h1 + .badge")).to_have_text("cancelled")
    assert gpuce.show(1)["state"] == "cancelled"

    revoke_tokens(gpuce)
    expect(page.get_by_label("Token")).to_be_visible()
    assert "alert(1)" not in page.content() and page.evaluate("sessionStorage.length") == 0
    sign_in(page, "gpuce_wrong")
    expect(page.get_by_role("alert")).to_contain_text("the token is unknown")


@pytest.mark.slow
def test_every_job_can_be_found_and_back_returns_to_the_same_place(visit, gpuce):
    gpuce("drain", "local")
    gpuce.sweep("--name", "search", "--param", "n=1..1000", "--", "sh", "-c", "exit {n}")
    failing = ["3", "250", "500", "750", "999"]
    gpuce("hold", "--all")
    gpuce("release", *failing)
    gpuce("undrain", "local")
    gpuce("wait", *failing, status=None)
    gpuce("drain", "local")
    page = visit()
    headers = bearing(make_token(gpuce))
    for number in range(60):
        job = {"command": ["true"], "options": {"name": f"single-{number}"}}
        assert page.request.post(page.url.replace("#/", "api/v1/jobs"), data=job, headers=headers).ok
    jobs = column(page, "Job")
    expect(jobs).to_have_count(50)
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("sweep:1 search.*995 held, 5 failed"))

    link(page, "Next").click()
    expect(jobs).to_have_text([f"{1001 + number} single-{number}" for number in range(49, 60)])
    link(page, "Previous").click()
    page.locator("#job-1040").scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    page.locator("#job-1040").click()
    expect(page.locator("h1:visible")).to_have_text("Job 1040 single-39")
    page.go_back()
    expect(page.locator("#job-1040")).to_be_focused()
    assert page.evaluate("scrollY") == top > 0

    find(page, "LE-57")
    expect(jobs).to_have_text(["1058 single-57"])
    find(page, "250, 1059-5000")
    expect(jobs).to_have_text(["250 search", "1059 single-58", "1060 single-59"])
    find(page, "nothing")
    link(page, "List them all.").click()
    expect(page.get_by_role("searchbox")).to_have_value("")
    link(page, "Mine").click()
    link(page, "5 failed").click()
    expect(jobs).to_have_text(["sweep:1 search"])
    assert any("user=" in one and "state=failed" in one for one in page.asked)
    link(page, "sweep:1 search").click()
    expect(jobs).to_have_text(failing)
    page.reload()
    expect(column(page, "n")).to_have_text(failing)


@pytest.mark.slow
def test_controls_act_on_one_job_or_on_all_that_are_listed(visit, gpuce):
    def answered(name, answer, notice):
        button(page, name).click()
        if answer:
            page.get_by_role("dialog").get_by_role("button", name=answer).click()
        expect(page.locator("#notice")).to_have_text(notice)

    gpuce.submit("--gpus", 8, *gated())
    gpuce.sweep("--name", "many", "--param", "n=1..70", "--", "true", "{n}")
    gpuce.submit("--name", "other", "--", "true")
    page = visit("/jobs/1")
    for name, notice, state in ("Suspend", "Suspended", "suspended"), ("Resume", "Resumed", "running"):
        answered(name, None, f"{notice} job 1.")
        gpuce.reach(1, state)
    go(page, "/jobs/72")
    answered("Hold", None, "Held job 72.")
    answered("Release", None, "Released job 72.")
    answered("Cancel job", "Cancel the job", "Cancelled job 72.")
    answered("Retry", None, "Retried job 72.")

    go(page, "/?q=many")
    expect(column(page, "Job")).to_have_text(["sweep:2 many"])
    answered("Hold", "Hold 70 jobs", "Held 70 jobs.")
    page.route(slow := re.compile(r"/listing\?search=other"), lambda route: None)
    find(page, "other")
    expect(page.locator("#rows [aria-busy=true] table")).to_contain_text("many")
    button(page, "Cancel").click()
    expect(page.locator("#problem")).to_contain_text("still the rows from before")
    page.unroute(slow)
    assert states(gpuce) == ["running", *["held"] * 70, "waiting"]
    gpuce("release", "2-4")
    go(page, "/sweeps/2?state=held")
    expect(column(page, "Job").first).to_have_text("5")
    button(page, "Cancel").click()
    expect(page.get_by_role("dialog")).to_contain_text("Cancel 67 jobs?")
    gpuce("hold", 2)  # It was not among those that the question is about.
    button(page, "Cancel 67 jobs").click()
    expect(page.locator("#notice")).to_have_text("Cancelled 67 jobs.")
    link(page, "67 cancelled").click()
    # Purge is offered at once, and refuses while the rows from before are shown.
    expect(column(page, "State").first).to_have_text("cancelled")
    answered("Purge", "Purge 67 jobs", "Purged 67 jobs.")
    assert states(gpuce) == ["running", "held", "waiting", "waiting", "waiting"]


@pytest.mark.slow
def test_changing_a_job_sends_only_what_was_edited(visit, gpuce):
    gpuce.submit("--gpus", 8, "--time", "1h", *gated())
    gpuce.submit("--time", "2h", "--gpu-mem", "8G", "--", "sh", "-c", 'echo "$WORD"; test -n "$WORD"')
    page = visit("/jobs/2", viewport=PHONE, color_scheme="dark")
    dialog = page.get_by_role("dialog")
    press(page, button(page, "Change"))
    expect(dialog.get_by_label("Time limit")).to_have_value("2h")
    assert fits(page)
    dialog.get_by_label("GPUs").fill("99")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("cannot change job 2")
    gpuce("update", 2, "--time", "3h")
    dialog.get_by_label("GPUs").fill("2")
    dialog.get_by_label("GPU memory").fill("")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_have_text("Changed job 2.")
    assert [gpuce.show(2)["request"][name] for name in ("gpus", "gpu_mem", "time")] == [2, None, 3 * 3600]

    go(page, "/jobs/1")
    expect(button(page, "Suspend")).to_be_visible()
    button(page, "Change").click()
    dialog.get_by_label("Time limit").fill("5h")
    assert dialog.get_by_label("GPUs").count() == 0
    button(page, "Change the job").click()
    expect(page.locator("#details")).to_contain_text("--time 5h")

    open_gate(gpuce)
    go(page, "/jobs/2")
    button(page, "Change and retry").click()
    dialog.get_by_label("Variables").fill("WORD=mended")
    button(page, "Change and retry the job").click()
    expect(page.locator("#attempts .badge")).to_have_text(["failed", "succeeded"])
    expect(page.locator("#stdout")).to_have_text("mended")
    assert "gpus = 2" in downloaded(page, button(page, "Job file")) and fits(page)


@pytest.mark.slow
def test_a_sweeps_failures_are_grouped_and_its_results_sorted(visit, gpuce, standin):
    standin.set(7, name="NVIDIA A100-SXM4-80GB", mem_total=81920)
    script = f"""
        case $0 in
        3|4) [ -e mended ] || {{ echo '{OUT_OF_MEMORY}' >&2; exit 1; }};;
        5) echo 'ValueError: {MARKUP}' >&2; exit 1;;
        esac
        echo '{{"acc": '$(($0 * 5 % 59))'.5, "seed": 18446744073709551615, "<b>": {{"k": [1]}}}}' >$GPUCE_RESULT
    """
    gpuce("drain", 7)
    gpuce.sweep("--name", "fit", "--param", "n=1..58", "--", "sh", "-c", script, "{n}")
    gpuce("wait", "sweep:1", status=None)
    gpuce("undrain", 7)
    page = visit("/sweeps/1", viewport=PHONE)
    groups = page.locator(".failure")
    expect(groups.locator("h3")).to_contain_text(
        ["2 jobs torch.OutOfMemoryError", f"1 job ValueError: {MARKUP}"]
    )
    expect(groups.first).to_contain_text("n=3,4")
    expect(column(page, "seed").first).to_have_text("18446744073709551615")
    assert fits(page) and page.locator("main img, main script, main table b").count() == 0
    too_many = {"failures": [], "ungrouped": {"failed": 2, "lost": 1, "waiting": 9}}
    page.route("**/why?*", lambda route: route.fulfill(json=too_many))
    page.reload()
    expect(page.locator("#failures")).to_contain_text("leave out 3 more jobs")
    page.unroute("**/why?*")
    page.reload()

    # The best and the worst are on different pages.
    press(page, link(page, "acc ↕"))
    expect(column(page, "acc")).to_contain_text(["1.5", "2.5", "3.5"])
    expect(column(page, "Job").first).to_have_text("12")
    page.keyboard.press("Enter")
    expect(column(page, "Job").first).to_have_text("47")
    link(page, "Next").click()
    expect(column(page, "acc")).to_have_text(["5.5", "4.5", "3.5", "2.5", "1.5", "", "", ""])

    groups.first.get_by_role("link").click()
    expect(page.locator("#tail")).to_have_text(OUT_OF_MEMORY)
    expect(page.locator("#failure")).to_contain_text("Retry with --gpu-mem")
    expect(page.locator("#params dt")).to_have_text("n")
    page.go_back()
    gpuce.write("mended", "")
    groups.first.get_by_role("button", name="Retry with --gpu-mem").click()
    expect(groups).to_have_count(1)
    assert [gpuce.reach(job, "succeeded")["gpus"][0]["index"] for job in (3, 4)] == [7, 7]
    go(page, "/jobs/3")
    expect(page.locator("#result dt")).to_have_text(["acc", "seed", "<b>.k"])
    expect(page.locator("#result dd")).to_have_text(["15.5", "18446744073709551615", "[1]"])


@pytest.mark.slow
def test_usage_has_the_figures_of_the_command_in_the_sites_zone(visit, gpuce):
    # Both are far from UTC. In one of them, the month cannot end during the test.
    times = (datetime.now(ZoneInfo(name)) for name in ("Pacific/Pago_Pago", "Pacific/Honolulu"))
    now = next(time for time in times if time.hour != 23)
    gpuce.environ |= {"TZ": now.tzinfo.key, "GPUCE_PRETEND": "1"}
    end = now.replace(day=1, hour=0, minute=0, second=0, microsecond=0).timestamp() - 1

    def run(model, hours, busy):
        seconds = round(3600 * hours)
        held = HeldDevices(model, 1, "gpu", 0 if busy is None else seconds, seconds * (busy or 0), None)
        return RunUsage("slurm", model, "slurm", "alice", end - seconds, end, holdings=(held,))

    add_records(Home(gpuce.environ), [run("A100", 10.45, 0.25), run("K20", 0.125, None)])
    page = visit("/usage", timezone_id="Asia/Tokyo", viewport=PHONE)
    link(page, "Last month").click()
    link(page, "Model").click()
    expect(column(page, "GPU-hours")).to_have_text(["10.45", "0.12"])
    expect(page.locator("h1:visible")).to_have_text("Usage of pretend GPUs")
    expect(page.locator(".lead")).to_contain_text(f"{now:%Z} (UTC{now.isoformat()[-6:]})")
    _, *rows, total = gpuce(*page.locator(".lead code").inner_text().split()[1:]).stdout.splitlines()
    assert page.locator("tbody td").all_text_contents() == " ".join(rows).split()
    assert page.locator(".figures dd").all_text_contents() == total.split()[1:6] and fits(page)

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    eventually(lambda: page.evaluate("getComputedStyle(document.body).backgroundColor") != light)

    report = page.context.new_page()
    report.set_content(gpuce("usage", "--html").stdout)
    assert report.get_by_text("10.45").first.is_visible() and fits(report)


@pytest.mark.slow
def test_the_page_says_what_a_token_may_do(visit, gpuce):
    def sign_in_with(scope):
        button(page, "Sign out").click()
        assert page.evaluate("sessionStorage.length") == 0
        sign_in(page, make_token(gpuce, "--scope", scope))

    gpuce.submit(*gated())
    page = visit("/jobs/1")
    controls, allowance = (
        page.get_by_role("group", name="Controls").get_by_role("button"),
        page.locator("#allowance"),
    )
    expect(controls).to_have_text(["Suspend", "Change", "Cancel job"])
    expect(allowance).to_be_hidden()
    sign_in_with("read,cancel")
    expect(controls).to_have_text(["Cancel job"])

    sign_in_with("read")
    expect(allowance).to_have_text("This token may read jobs. It may not submit, change or cancel them.")
    expect(page.locator("h1 + .badge")).to_have_text("running")
    assert controls.count() == link(page, "Submit").count() == 0
    go(page, "/submit")
    expect(page.locator("h1:visible")).to_have_text("This token may not submit jobs")

    sign_in_with("create")
    page.get_by_label("Command").fill("true")
    button(page, "Submit job").click()
    expect(page.locator("#notice")).to_have_text("Submitted job 2.")
    go(page, "/")
    expect(page.locator("h1:visible")).to_have_text("This token may not read jobs")
    assert page.get_by_role("alert").count() == 0


@pytest.mark.slow
def test_the_form_is_checked_before_any_file_is_sent_and_survives_its_token(visit, gpuce):
    def refused(complaint):
        button(page, "Submit job").click()
        expect(page.get_by_role("alert")).to_contain_text(complaint)

    page = visit("/submit", viewport=PHONE)
    page.get_by_label("Command").fill("  \n")
    refused("The command is blank")
    page.get_by_label("Command").fill("tr a-z A-Z <'in #1' >out.txt; echo $GPUCE_GPU_COUNT >&2")
    page.get_by_label("GPUs").fill("3")
    page.get_by_label("Input files").set_input_files(path := gpuce.write("in #1", "hello"))
    page.get_by_label("Output files").fill("*.txt")
    page.get_by_label("Time limit").fill("soon")
    refused("time: ")
    assert ["-check/" in one for one in page.asked if one.startswith("PUT")] == [True]
    eventually(lambda: uploaded(gpuce) == [])
    assert fits(page)

    page.get_by_label("Time limit").fill("1h")
    path.write_text("edited")
    os.utime(path, (10**9, 10**9))
    refused("in #1 has changed")
    page.get_by_label("Input files").set_input_files(path)
    revoke_tokens(gpuce)
    sign_in(page, make_token(gpuce))
    button(page, "Submit job").click()
    expect(page.locator("#stderr")).to_have_text("3")
    assert downloaded(page, page.get_by_role("button", name="out.txt")) == "EDITED"
    assert len(gpuce.json("ls")) == 1

    link(page, "Submit").click()
    page.get_by_label("Command").fill("echo {n}")
    page.get_by_label("Parameters").fill("n = 7..8")
    button(page, "Remove in #1").click()
    button(page, "Submit job").click()
    expect(column(page, "n")).to_have_text(["7", "8"])
    button(page, "Sign out").click()
    expect(page.locator("[name=command]")).to_have_value("")


@pytest.mark.slow
def test_an_upload_shows_its_progress_and_leaves_nothing_when_it_is_stopped(visit, gpuce):
    gpuce.configure('[serve]\nmax_sandbox = "1G"')
    for name, size in ("first", 10), ("large", 1 << 29), ("huge", 1 << 30):
        os.truncate(gpuce.write(name, ""), size)
    page = visit("/submit")
    page.get_by_label("Command").fill("true")
    page.get_by_label("Input files").set_input_files(
        [gpuce.folder / name for name in ("first", "large", "huge")]
    )
    button(page, "Submit job").click()
    expect(page.get_by_role("alert")).to_contain_text("this site takes 1 GiB at most")

    button(page, "Remove huge").click()
    gpuce.configure('[serve]\nmax_sandbox = "513M"')
    elsewhere, headers = page.url.replace("#/submit", "api/v1/uploads/other"), bearing(make_token(gpuce))
    assert page.request.put(f"{elsewhere}/data", data=bytes(2 << 20), headers=headers).ok
    button(page, "Submit job").click()
    expect(page.get_by_role("alert")).to_contain_text("uploads that no job has taken yet")
    assert page.request.delete(elsewhere, headers=headers).ok

    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 200_000}
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", slow)
    button(page, "Submit job").click()
    expect(page.get_by_role("progressbar")).to_have_accessible_name(re.compile("large: .* [KM]iB of 512 MiB"))
    assert "first" in uploaded(gpuce)
    button(page, "Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was submitted")
    eventually(lambda: uploaded(gpuce) == [])
    assert gpuce.json("ls") == []


@pytest.mark.slow
def test_cards_that_hang_or_fail_and_a_service_that_hangs(visit, gpuce, standin):
    gpuce.submit("--gpus", 2, *gated())
    hot, lost = (gpu["index"] for gpu in gpuce.reach(1, "running")["gpus"])
    page = visit("/submit")
    held = []
    page.route("**/devices*", lambda route: held.append(route))
    link(page, "Overview").click()
    expect(page.locator("#job-1")).to_be_visible()
    expect(page.locator("#devices")).to_contain_text("The cards have not answered since")

    standin.set(hot, temp=99)
    standin.set(lost, fail="*:15")
    page.unroute("**/devices*")
    cards = page.locator(".device")
    expect(cards.nth(hot).locator(".hot")).to_have_text("99 °C")
    cause = eventually(lambda: (reason := gpuce.json("gpus")[lost]["reason"]) and "bus" in reason and reason)
    expect(cards.nth(lost)).to_contain_text(cause.rpartition("); ")[2])
    expect(cards.nth(lost)).to_contain_text("job 1")

    service = int((gpuce.folder / "serve.pid").read_text())
    os.kill(service, signal.SIGSTOP)
    try:
        expect(page.locator("#silence")).to_contain_text(re.compile(r"no answer since .*\d:\d\d:\d\d"))
        expect(page.locator("#view.stale #job-1")).to_be_visible()
    finally:
        os.kill(service, signal.SIGCONT)
    expect(page.locator("#silence")).to_be_hidden()


@pytest.mark.slow
def test_a_log_stays_put_while_it_is_read_and_a_purged_job_goes(visit, gpuce):
    gpuce.submit("--", "sh", "-c", "seq 30000; until [ -e gate ]; do sleep 0.1; done; seq 30001 60000")
    page = visit("/jobs/1")
    log = page.locator("#stdout")
    expect(log).to_contain_text("30000")
    log.evaluate("log => log.scrollTop = 1000")
    text = log.text_content()
    open_gate(gpuce)
    expect(page.locator("h1 + .badge")).to_have_text("succeeded")
    expect(button(page, "Show new lines")).to_be_visible()
    assert log.evaluate("log => log.scrollTop") == 1000 and log.text_content() == text
    button(page, "Show new lines").click()
    expect(log).to_contain_text("60000")
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 8
    assert downloaded(page, button(page, "Download")).split() == list(map(str, range(1, 60001)))

    gpuce("purge", 1)
    expect(page.locator("#view")).to_contain_text("it has been purged")
    assert log.count() == page.locator(".badge:visible").count() == 0
    assert "GET /jobs/1" in page.asked and "GET /jobs/1/output" not in page.asked


@pytest.mark.slow
def test_on_a_shared_site_others_jobs_are_seen_but_not_opened_or_touched(browser, folder, standin):
    with systems.running(folder, "", standin.environ) as system:
        owner, visitor = system.user("daemon"), system.user("bin")
        owner.sweep(
            "--name",
            "s3cret",
            "--gpus",
            8,
            "--param",
            "s3cret=1..3",
            "--",
            "sh",
            "-c",
            "test {s3cret} != 1 && sleep 900",
        )
        owner.reach(2, "running")
        visitor.submit("--name", "mine", "--", "true")
        with signed_in(browser, visitor) as page:
            expect(column(page, "Job")).to_have_text(["sweep:1", "4 mine"])
            button(page, "Cancel").click()
            expect(page.get_by_role("dialog")).to_contain_text("Cancel job 4?")
            button(page, "Cancel the job").click()
            expect(page.locator("#notice")).to_have_text("Cancelled job 4.")
            press(page, link(page, "daemon"))
            expect(column(page, "Job")).to_have_text(["sweep:1"])
            assert button(page, "Cancel").count() == 0
            link(page, "Mine").click()
            expect(column(page, "Job")).to_have_text(["4 mine"])
            for view, sign in ("/sweeps/1", "#job-3"), ("/jobs/1", "#details"):
                go(page, view)
                expect(page.locator(sign)).to_be_visible()
                assert "s3cret" not in page.content() and page.locator("#view button").count() == 0
            expect(page.locator("#notes")).to_contain_text("Only its owner")
        assert states(owner) == ["failed", "running", "waiting", "cancelled"]


def test_a_sweep_names_all_its_hosts_and_says_which_jobs_are_stale(browser, folder, nvml_library):
    with contextlib.closing(StandinHosts(folder, nvml_library)) as hosts:
        laptop, away = hosts.laptop, hosts.add("a")
        hosts.add("b")
        jobs = laptop.sweep("--on", "a,b", "--gpus", 4, "--param", "n=901,902", "sleep", "{n}")
        assert [laptop.reach(job, "running")["target"] for job in jobs] == ["a", "b"]
        with signed_in(browser, laptop) as page:
            expect(column(page, "Target")).to_have_text(["a, b"])
            away.cut(closing=True)
            go(page, f"/sweeps/{jobs[0]}")
            expect(column(page, "State")).to_have_text(["running (stale)", "running"])
            expect(column(page, "Target")).to_have_text(["a", "b"])
            go(page, f"/jobs/{jobs[0]}")
            expect(page.locator("#notes")).to_contain_text("The target a does not answer")
