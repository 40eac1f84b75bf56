"""The system's Chromium, which can reach only loopback."""

import contextlib

from playwright.async_api import async_playwright

from tests.support.needs import need_program
from tests.support.processes import PATIENCE_S

FLAGS = [
    "--disable-background-networking",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.asynccontextmanager
async def chromium():
    program = need_program("chromium")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextlib.asynccontextmanager
async def visit(browser, url, **options):
    """Fails if a script throws, breaks the content policy, or asks another origin for anything."""
    async with await browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_S * 1e3)
        page, asked, faults = await context.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        await page.goto(url)
        try:
            yield page
        finally:
            assert not faults
        assert asked and all(address.startswith(f"{url.rstrip('/')}/") for address in asked)
