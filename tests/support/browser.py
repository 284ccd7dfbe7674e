"""A real Chromium, with no network."""

import shutil

import pytest

HOSTILE = '</script><script>window.owned = 1</script><img src="http://127.0.0.1:9/x" onerror="window.owned = 1">'
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser_page():
    """A module's tests share one window, since opening one costs more than most tests do."""
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=30_000)  # for a busy machine
    with sync_playwright() as playwright:
        arguments = [*_NO_NETWORK, "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=arguments).new_page()


@pytest.fixture
def open_report(browser_page):
    """Whatever a test does, the page must raise no error, run no foreign script and request nothing."""
    page, problems = browser_page, []

    def note_request(request):
        if not request.url.startswith(("file:", "data:")):
            problems.append(request.url)

    def note_error(error):
        problems.append(error)

    def open_(folder, address="", anew=False):
        """Unless `anew`, a report that is open already only goes to the address, which saves a second."""
        if anew:
            page.goto("about:blank")
        page.goto(f"{(folder / 'report.html').as_uri()}#{address}")
        page.evaluate("new Promise(requestAnimationFrame)")
        return page

    page.set_viewport_size({"width": 1280, "height": 720})
    page.on("pageerror", note_error)
    page.on("request", note_request)
    yield open_
    page.remove_listener("pageerror", note_error)
    page.remove_listener("request", note_request)
    assert page.evaluate("window.owned") is None
    assert not problems


def texts_of(page, selector):
    return page.locator(selector).all_text_contents()


def column(page, table, number):
    return texts_of(page, f"#{table} tbody tr td:nth-child({number})")


def plot(page, metric):
    """A chart is drawn only once it is near the window."""
    figure = page.locator(f'[data-metric="{metric}"]')
    figure.scroll_into_view_if_needed()
    return figure.locator(".js-plotly-plot")


def resize(page, width, height=768):
    """Return once the page and its charts have adapted."""
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate("new Promise(requestAnimationFrame)")
    page.wait_for_function(
        "() => [...document.querySelectorAll('.js-plotly-plot')]"
        ".every((plot) => Math.abs(plot.querySelector('svg').clientWidth - plot.clientWidth) < 2)"
    )
