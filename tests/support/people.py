"""Members for tests of who may do what."""

PASSWORD = "made-up pass phrase"


def bearer(credential):
    return {"authorization": f"Bearer {credential}"}


def add_member(gateway, name, **fields):
    reply = gateway.http.post("/api/members", json={"name": name, **fields})
    assert reply.is_success, reply.text
    return name


def log_in(gateway, name, password=PASSWORD, headers=None):
    return gateway.http.post("/api/auth/login", json={"name": name, "password": password}, headers=headers)


def logged_in(gateway, name, **fields):
    """The headers of a new member's login."""
    return bearer(log_in(gateway, add_member(gateway, name, password=PASSWORD, **fields)).json()["token"])


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]
