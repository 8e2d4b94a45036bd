"""Gives a new server some of everything."""

from tests.support.runs import AGENT_RUNS, submit, upload
from tests.support.samples import CHAT
from tests.support.sdk_records import sent


def stock(gateway, provider):
    """The names of what it made, by the parameter that takes them."""

    def post(path, body=None, **headers):
        return gateway.http.post(path, json=body, headers=headers).raise_for_status()

    gateway.set_logging(log_input_output=True)
    provider.replies(CHAT.reply)
    calls = [gateway.row(post(CHAT.path, CHAT.request, **{"x-correlation-id": "run"})) for _ in range(3)]
    for name in ("spare", "other"):
        post("/api/workspaces", {"name": name})
        post("/api/members", {"name": name, "password": "made-up-password"})
        gateway.new_key(name, budget_usd=1)
    post("/v1/logs/batch", [sent(), sent(pii_signals=["email"])])
    jobs = [post(AGENT_RUNS, {"instruction": "Wait.", "model": "gpt-4o-mini"}).json() for _ in range(2)]
    jobs.append(submit(gateway, upload(gateway, b"never unpacked")))
    post(f"{jobs[0]['status_url']}/cancel")
    return {
        "path.name": ["spare", "other", "mock"],
        "path.request_id": [call["request_id"] for call in calls],
        "path.job_id": [job["job_id"] for job in jobs],
        "path.system_id": [post("/v1/systems", {"name": "spare"}).json()["id"]],
        "path.run_id": ["run"],
        "path.seq": ["1", "2"],
        "query.workspace": ["default"],
        **{
            f"query.{name}": ["0001-01-01", "2026-01-31T09:30:00+02:00"]
            for name in ("start_date", "since", "date_from")
        },
        **{f"query.{name}": ["9999-12-31", "2999-01-31T09:30:00"] for name in ("end_date", "until", "date_to")},
    }
