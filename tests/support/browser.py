"""A real Chromium, with no network."""

import shutil

import pytest

_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_NO_NETWORK, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_report(browser):
    """Whatever a test does, the page must raise no error, run no foreign script and request nothing."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

    def open_(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_
    assert page.evaluate("window.owned") is None
    assert not problems
    page.close()


def column(page, table, number):
    return page.locator(f"#{table} tbody tr td:nth-child({number})").all_text_contents()
