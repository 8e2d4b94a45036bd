"""Jobs that run elsewhere, reported over plain HTTP."""

import json

from tests.support.budgets import unique
from tests.support.people import bearer
from tests.support.runs import EXTERNAL_JOBS, harbor_result


class Job:
    """Does what the plug-in does."""

    def __init__(self, gateway, key=None, harbor_id=None, **fields):
        self.gateway, self.key, self.harbor_id = gateway, key or gateway.new_key(unique("ci")), harbor_id or unique("h")
        body = {"harbor_job_id": self.harbor_id, "task_slug": "nightly", "origin": "plugin", **fields}
        self.opened = gateway.http.post(EXTERNAL_JOBS, json=body, headers=bearer(self.key))
        self.id = self.opened.json().get("job_id")

    def post(self, route, **body):
        return self.gateway.http.post(f"{EXTERNAL_JOBS}/{self.id}/{route}", json=body, headers=bearer(self.key))

    def start(self, name, model="openai/dime"):
        return self.post("keys", trial_name=name, harbor_agent="terminus-2", model=model, task=name.partition("__")[0])

    def lease(self, name):
        return self.start(name).raise_for_status().json()["api_key"]

    def report(self, name, files=None, **result):
        files = {"result.json": json.dumps(harbor_result(name, **result)), **(files or {})}
        return self.post("results", trial_name=name, files=files).raise_for_status().json()

    def finish(self):
        self.post("finish").raise_for_status()
        return self.status()

    def status(self):
        return self.gateway.http.get(self.opened.json()["status_url"]).json()
