"""A graph in real netron. `python tests/netron_page.py URL OUT.png` takes the pictures in docs/."""

import contextlib
import shutil
import sys

from playwright.sync_api import sync_playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def netron_page(chromium, url, width=1100, height=900):
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[*_OFFLINE, rules])
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(url) else route.abort())
        page.goto(url)
        page.get_by_role("button", name="Accept").click()
        page.locator(".graph-node").first.wait_for()
        yield page
        browser.close()


if __name__ == "__main__":
    with netron_page(shutil.which("chromium"), sys.argv[1], *map(int, sys.argv[3:])) as page:
        page.wait_for_timeout(1500)
        page.screenshot(path=sys.argv[2])
