import itertools

import httpx2
import pytest

from tests.support.people import add_member, bearer

NUMBERS = itertools.count()


class Team:
    """A workspace of its own, and so a chain of its own."""

    def __init__(self, gateway, **key_fields):
        self.gateway, self.name = gateway, f"team-{next(NUMBERS)}"
        gateway.http.post("/api/workspaces", json={"name": self.name})
        self.key = gateway.new_key(self.name, member=add_member(gateway, self.name, workspace=self.name), **key_fields)
        self.http = httpx2.Client(base_url=gateway.url, headers=bearer(self.key), trust_env=False)

    def post(self, *records):
        return self.http.post("/v1/logs/batch", json=list(records))

    def send(self, *records):
        reply = self.post(*records)
        assert reply.status_code == 202, reply.text
        return reply.json()

    def export(self, **params):
        return self.http.get("/v1/logs/export", params=params).json()

    def as_admin(self, method, path, body=None):
        return self.gateway.http.request(method, path, json=body, params={"workspace": self.name})


@pytest.fixture
def new_team():
    return Team


@pytest.fixture
def team(gateway):
    return Team(gateway)
