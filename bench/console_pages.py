"""Times each page of the console on a large log, for an admin and for a member."""

import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from statistics import median

import aiohttp

from bench.errors import BenchError
from bench.history import MEMBER
from bench.server import Server

TARGET_MS = 500
REPEATS = 3
_PASSWORD = "made-up pass phrase"


def pages(call_id: str, run_id: str) -> dict[str, str]:
    """Those that a member may open too."""
    week_ago = f"{datetime.now(UTC) - timedelta(7):%Y-%m-%d}"
    return {
        "Usage: 7 days": "/",
        "Usage: 24 hours": "/?range=24h",
        "Usage: 90 days": "/?range=90d",
        "Usage: 30 days of a model": "/?range=30d&model=model-3",
        "Logs": "/logs",
        "Logs: errors up to a week ago": f"/logs?status_code_from=500&end_date={week_ago}",
        "Logs: a rare word": "/logs?search=ticket999980",
        "Logs: a word in most bodies": "/logs?search=cache",
        **{f"Logs: the tab `{tab}`": f"/logs?tab={tab}" for tab in ("mcp", "search", "judge", "sdk")},
        "A call": f"/logs/call?id={call_id}",
        "A call's receipt": f"/logs/call?id={call_id}&view=receipt",
        "Runs": "/runs",
        "Runs: the start of an id": "/runs?find=run-1",
        "A run": f"/runs/view?id={run_id}",
        "Two runs": f"/runs/compare?a={run_id}&b={run_id}",
        "Evidence": "/evidence",
        "Keys": "/keys",
        "Tracing": "/settings/tracing",
        "Policy": "/settings/policy",
        "Account": "/account",
    }


def pages_of_admins() -> dict[str, str]:
    return {
        "Logs: the tab `audit`": "/logs?tab=audit",
        "A key": "/keys/view?name=admin",
        "Members": "/members",
        "A member": f"/members/view?name={MEMBER}",
        "A workspace": "/members/workspace?name=default",
        "Providers": "/providers",
        "Log management": "/settings",
    }


async def time_pages(server: Server, api: aiohttp.ClientSession) -> AsyncIterator[str]:
    async with _browser(server) as admin, _browser(server) as member:
        await _sign_in(admin, api, "admin")
        await _sign_in(member, api, MEMBER)
        async with api.get(f"/api/logs?user={MEMBER}&status_code=200&limit=1", raise_for_status=True) as reply:
            [call] = (await reply.json())["items"]
        await _load(server, admin, "/account")  # the first page loads the console's code

        yield "| Console page | Admin, ms | Its CPU, ms | Member, ms | Its CPU, ms | Target, ms | Verdict |"
        yield "|---|---|---|---|---|---|---|"
        shared = pages(call["request_id"], call["correlation_id"])
        for name, path in (shared | pages_of_admins()).items():
            times = [
                await _medians(server, reader, path) for reader in ((admin, member) if name in shared else [admin])
            ]
            cells = [f"{figure:,.0f}" for pair in times for figure in pair] + ["", ""] * (name not in shared)
            verdict = "met" if max(took for took, _ in times) < TARGET_MS else "missed"
            yield f"| {name} | {' | '.join(cells)} | {TARGET_MS} | {verdict} |"


def _browser(server: Server) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(server.url, cookie_jar=aiohttp.CookieJar(unsafe=True))  # so that an IP may set one


async def _sign_in(browser: aiohttp.ClientSession, api: aiohttp.ClientSession, name: str) -> None:
    await api.patch(f"/api/members/{name}", json={"password": _PASSWORD}, raise_for_status=True)
    await browser.post("/login", data={"name": name, "password": _PASSWORD}, allow_redirects=False)


async def _medians(server: Server, browser: aiohttp.ClientSession, path: str) -> tuple[float, float]:
    took, cpu = zip(*[await _load(server, browser, path) for _ in range(REPEATS)], strict=True)
    return median(took), median(cpu)


async def _load(server: Server, browser: aiohttp.ClientSession, path: str) -> tuple[float, float]:
    """Milliseconds to the end of the page, and those of the server's processor."""
    cpu_before, started = server.process.cpu_seconds(), time.perf_counter()
    async with browser.get(path, allow_redirects=False) as reply:
        text = await reply.text()
    took = time.perf_counter() - started
    if reply.status != 200:
        raise BenchError(f"GET {path} gave {reply.status}: {text[-1000:]}")
    return 1000 * took, 1000 * (server.process.cpu_seconds() - cpu_before)
