"""Real Chromium, which fails a test on any console error, unasked dialog or request to another host."""

import os
import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.jail import installed
from tests.support.people import PASSWORD, add_member

# Each closes whatever it may stand in, then tries to run script or to load an image.
HOSTILE = "\"'><script>alert(1)</script><img src=http://127.0.0.1:9/x onerror=alert(2)>{{7*7}}"
HOSTILE_NAME = "\"'><img src=x onerror=alert(3)>{{7*7}}&a=#b"  # names may have no slash
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-quic"]
_FRUGAL = ["--in-process-gpu", "--disable-software-rasterizer", "--enable-features=NetworkServiceInProcess2"]
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium(home):
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        program = installed("chromium/usr/lib/chromium/chromium-headless-shell")
        lib = program.parents[1]
        env["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, [*lib.glob("*-gnu"), *lib.glob("*-gnu/pulseaudio")]))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, *_FRUGAL, _LOOPBACK_ONLY], env=env)


@contextmanager
def watched_page(browser, gateway, **options):
    """A test that expects a complaint, such as of a 404, takes it out of `page.problems`."""
    with browser.new_context(base_url=gateway.url, **options) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        problems = page.problems = []

        def on_dialog(dialog):
            if dialog.type != "confirm":
                problems.append(f"{dialog.type}: {dialog.message}")
            dialog.accept()

        page.on("dialog", on_dialog)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(gateway.url) or problems.append(request.url))
        yield page
        assert not problems, problems


def printed_link(gateway):
    found = re.search(r"http://\S+/login\?token=\S+", gateway.output)
    return found and found[0]


def sign_in(page, gateway, name, role):
    """As a new member with that role, unless the name is taken."""
    if gateway.http.get(f"/api/members/{name}").is_error:
        add_member(gateway, name, role=role, password=PASSWORD)
    assert page.request.post("/login", form={"name": name, "password": PASSWORD}, max_redirects=0).status == 303
    return page
