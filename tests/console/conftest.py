from contextlib import ExitStack

import pytest

from tests.support.browser import chromium, sign_in, watched_page


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Playwright keeps an event loop running, so it may not outlast these tests."""
    with chromium(tmp_path_factory.mktemp("browser")) as running:
        yield running


@pytest.fixture
def visit(browser):
    """Gives a page of this gateway, signed in as the member with that name and role, if any."""
    with ExitStack() as stack:

        def visit(gateway, name=None, role="member", **options):
            page = stack.enter_context(watched_page(browser, gateway, **options))
            return sign_in(page, gateway, name, role) if name else page

        yield visit
