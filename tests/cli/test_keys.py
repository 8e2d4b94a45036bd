import json

from tests.support.samples import CHAT


def test_a_running_server_follows_the_command_line(any_gateway, provider):
    provider.script = CHAT.script
    key = any_gateway.run("keys", "create", "from-shell").stdout.strip()
    assert CHAT.call(any_gateway, key).status_code == 200
    assert [key["name"] for key in json.loads(any_gateway.run("keys", "--json").stdout)] == ["admin", "from-shell"]
    assert any_gateway.run("keys", "revoke", "from-shell").returncode == 0
    assert CHAT.call(any_gateway, key).status_code == 401
