import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.providers.rig import table
from tests.support.provider import event
from tests.support.samples import CHAT
from tests.support.sinks import everything_kept


@pytest.fixture
def use(server, provider, tmp_path):
    def use(script, *lines):
        """In the script, $n counts its runs."""
        (tmp_path / "key.sh").write_text(f"cd {tmp_path}; echo >> runs; n=$(grep -c '' runs); {script}")
        # A breaker outlasts a reload, so each test's provider has an address of its own.
        server.use(
            table("p", f"{provider.origin}/{tmp_path.name}", f'api_key_command = ["sh", "{tmp_path}/key.sh"]', *lines)
        )

    return use


def keys(provider):
    return [each.headers.get("authorization", "").removeprefix("Bearer ") for each in provider.received]


def test_one_run_serves_all_waiting_calls_and_the_model_list(use, server, provider):
    use("sleep 0.2; echo key-$n$COUNTERFOIL_ADMIN_KEY")
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: CHAT.call(server).is_success, range(8)))
    provider.replies({"data": []})
    server.http.get("/v1/models")
    assert keys(provider) == ["key-1"] * 9


def test_a_refused_key_is_replaced_within_the_call_but_not_for_every_call(use, server, provider):
    use("echo key-$n")
    provider.script = lambda got: got.reply({}, 401) if "key-1" in got.headers["authorization"] else CHAT.script(got)
    assert CHAT.call(server).is_success
    provider.replies({"error": "no"}, status=401)
    assert [CHAT.call(server).json() for _ in range(3)] == [{"error": "no"}] * 3
    assert keys(provider) == ["key-1", "key-2", "key-2", "key-3", "key-3", "key-3"]


def test_an_old_key_is_refreshed_and_kept_if_that_fails(use, server, provider):
    use("echo key-$n; test $n -lt 3", "api_key_refresh_seconds = 0.001")
    assert all(CHAT.call(server).is_success for _ in range(4))
    assert keys(provider) == ["key-1", "key-2", "key-2", "key-2"]
    assert server.providers["p"]["health"]["key_error"].endswith("ended with status 1.")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo leaked-$n; echo leaked-$n >&2; exit 3", "ended with status 3"),
        ("echo leaked-$n; echo more", "must print the key alone"),
        ("yes leaked-$n", "printed over 16 KiB"),
        ("exec sleep 30", "did not end within 0.5 s"),
    ],
)
def test_a_failing_command_is_its_providers_failure(use, server, provider, script, cause):
    use(script, "api_key_timeout_seconds = 0.5", table("spare", provider.url))
    row = server.row(CHAT.call(server))
    (given_up,) = row["log_metadata"]["fallback_attempts"]
    assert (row["provider"], row["cost_usd"], given_up["error_type"]) == ("spare", 0.000027, "provider_key_unavailable")
    assert cause in given_up["error_message"]
    assert "leaked-1" not in f"{row}{server.output}"


def test_a_fetched_key_reaches_no_client_and_no_record(use, server, provider):
    use("echo fetched-canary-$n")
    provider.script = lambda got: got.stream([event({"error": {"message": got.headers["authorization"][7:]}})])
    echoed = CHAT.call(server, stream=True, headers={"x-log-full": "true"})
    assert "fet***ry-1" in echoed.text
    server.row(echoed)
    provider.script = CHAT.script
    row = server.row(CHAT.call(server, user="fetched-canary-1"))
    assert row["request_body"]["user"] == "fet***ry-1"
    assert re.findall(rb"fetched-canary-1", everything_kept(server)) == []
