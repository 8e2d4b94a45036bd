"""The life of the installation in a fixture: its settings, its provider, and a bit of everything that it can store."""

from tests.compatibility.stored import FIXED_URL, PROVIDER_ORIGIN, answer
from tests.support import runs
from tests.support.gateway import eventually
from tests.support.people import PASSWORD, add_member, bearer, log_in
from tests.support.samples import CHAT, CONVERSATIONS, EMBEDDINGS, MESSAGES, RESPONSES, completion, message
from tests.support.sdk_records import sent

# Rows are kept for ever, or the first start in a later year would delete them.
CONFIG = f"""
[providers.mock]
base_url = "{PROVIDER_ORIGIN}/v1"
api_key_env = "MOCK_KEY"

[providers.chat-only]
base_url = "{PROVIDER_ORIGIN}/v1"
protocols = ["chat"]

[models."*"]
providers = ["mock"]

[models.house]
providers = [{{ name = "chat-only", model = "gpt-4o-mini" }}]
input_cost_per_1m = 1.5
output_cost_per_1m = 6

[mcp_servers.docs]
url = "{PROVIDER_ORIGIN}/mcp"

[resilience]
max_retries = 0
breaker_failures = 0

[logging]
log_retention_days = 0

[tracing]
allow_hosts = ["127.0.0.1"]

[runs]
allow_archive_hosts = ["127.0.0.1"]
serve_runs_jobs = false
"""
RUN = "run-7"
LANGFUSE = {"host": FIXED_URL, "public_key": "pk-lf-made-up", "secret_key": "made-up-langfuse-secret-41d2"}
LONG_TEXT = "Zürich, 東京 and a marmalade 🍊. " * 30  # long enough to be stored apart from its body
CACHED = {"input_tokens": 10, "output_tokens": 20, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90}
TOOL_USE = {"type": "tool_use", "id": "toolu_1", "name": "look_up", "input": {"city": "Zürich"}}


def user_says(text):
    return [{"role": "user", "content": text}]


def provider_script(exchange):
    """Answer as a model provider and as an MCP server. Some prompts and models choose a special answer."""
    request = exchange.json if exchange.body else {}
    if exchange.command == "GET":
        exchange.reply(RESPONSES.reply)
    elif exchange.path == "/mcp":
        is_start = request["method"] == "initialize"
        result = {"protocolVersion": "2025-11-25"} if is_start else {"content": [{"type": "text", "text": "Page 3"}]}
        exchange.reply({"jsonrpc": "2.0", "id": request["id"], "result": result})
    elif b"Fail" in exchange.body:
        exchange.reply({"error": {"message": "The model is overloaded.", "type": "server_error"}}, status=503)
    elif b"Hang" in exchange.body:
        exchange.wait_for_hang_up()
    elif b"Use a tool" in exchange.body:
        exchange.reply(message(CACHED, content=[TOOL_USE], stop_reason="tool_use"))
    elif request["model"] == "unlisted":
        exchange.reply(completion(model="unlisted"))
    elif request["model"] == "vendor/billed":
        exchange.reply(completion({"prompt_tokens": 100, "completion_tokens": 20, "cost": 0.0125}, "vendor/billed"))
    else:
        next(each for each in (*CONVERSATIONS, EMBEDDINGS) if exchange.path.endswith(each.path)).script(exchange)


def add_accounts(gateway):
    """Return the keys, by name."""
    gateway.http.post("/api/workspaces", json={"name": "research", "budget_usd": 500}).raise_for_status()
    add_member(gateway, "dana", workspace="research", password=PASSWORD, budget_usd=50)
    add_member(gateway, "avery", role="auditor")
    log_in(gateway, "dana").raise_for_status()
    assert log_in(gateway, "dana", "not the pass phrase").status_code == 401
    gateway.http.put("/api/members/dana/tracing", json=LANGFUSE | {"enabled": False}).raise_for_status()
    fields = {
        "app": {"member": "dana", "tags": ["team-a", "prod"], "budget_usd": 20, "run_budget_usd": 5},
        "limited": {"allowed_models": ["gpt-*"], "rate_limit_rpm": 600, "budget_usd": 1, "budget_mode": "soft"},
        "tiny": {"budget_usd": 0.000001},
        "revoked": {},
    }
    keys = {name: gateway.new_key(name, **each) for name, each in fields.items()}
    gateway.http.delete("/api/api-keys/revoked").raise_for_status()
    gateway.http.post("/api/runs/stopped-run/stop").raise_for_status()
    return keys


def converse(gateway, key, run):
    """Call each protocol, streamed and not. Return the replies."""
    headers = {"x-correlation-id": run, "x-claude-code-session-id": f"session-of-{run}"}
    return [
        sample.call(gateway, key, headers, stream=stream).raise_for_status()
        for sample in CONVERSATIONS
        for stream in (False, True)
    ]


def make_calls(gateway, keys):
    gateway.row(CHAT.call(gateway, keys["limited"]).raise_for_status())  # bodies are still off
    gateway.set_logging(log_input_output=True, sensitive_keys="patient")
    converse(gateway, keys["app"], RUN)
    turns = user_says(LONG_TEXT)
    later_turns = [*turns, {"role": "assistant", "content": "Hi there"}, *user_says("And then?")]
    replies = [
        CHAT.call(gateway, keys["app"], messages=turns, metadata={"patient": "Made Up"}),
        CHAT.call(gateway, keys["app"], messages=later_turns),
        MESSAGES.call(gateway, keys["app"], messages=user_says("Use a tool")),
        MESSAGES.call(gateway, keys["app"], model="house"),
        EMBEDDINGS.call(gateway, keys["app"]),
        CHAT.call(gateway, model="unlisted"),
        CHAT.call(gateway, model="vendor/billed"),
        CHAT.call(gateway, keys["app"], messages=user_says("Fail")),
        MESSAGES.call(gateway, keys["limited"]),
        CHAT.call(gateway, keys["tiny"]),
        erased := RESPONSES.call(gateway, keys["app"], input="Erase this", store=False),
    ]
    assert [reply.status_code for reply in replies] == [*[200] * 7, 503, 403, 429, 200]
    gateway.http.post("/api/logs/erase", json={"request_id": gateway.row(erased)["request_id"]}).raise_for_status()

    headers = bearer(keys["app"]) | {"accept": "application/json, text/event-stream"}
    start = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "fixture", "version": "1"}}
    for method, params in (("initialize", start), ("tools/call", {"name": "find", "arguments": {"word": "ledger"}})):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = gateway.http.post("/servers/docs/mcp", json=request, headers=headers).raise_for_status()
        headers |= {name: value for name, value in reply.headers.items() if name == "mcp-session-id"}
    gateway.row(reply)


def add_sdk_records(gateway):
    gateway.http.put("/v1/policies", json={"max_token_threshold": 1000}).raise_for_status()
    system = gateway.http.post("/v1/systems", json={"name": "triage", "description": "Sorts tickets"}).json()
    records = [
        sent(client_id="app-1", client_seq=1, agent="triage", event_metadata={"system_id": system["id"]}),
        sent(client_id="app-1", client_seq=3, policy_tag="hipaa", pii_signals=["ssn"], token_count=2000),
    ]
    gateway.http.post("/v1/logs/batch", json=records).raise_for_status()


def queue_job(gateway):
    """Submit a job that stays queued, since this server runs none. What it is to do is stored encrypted."""
    request = {"instruction": "Write a haiku.", "model": "gpt-4o-mini", "harbor_agent": "nop", "budget_usd": 0.5}
    return gateway.http.post(runs.AGENT_RUNS, json=request).raise_for_status().json()


def rows_of(gateway, log_type):
    return answer(gateway, f"/api/logs?log_type={log_type}&page_size=200")["items"]


def totals(gateway):
    """Return the answers about usage and spend, by path."""
    paths = [
        "/api/logs/usage-stats",
        "/api/logs/usage-stats/hourly",
        "/api/logs/usage-stats?group_by=day&group_by=workspace&group_by=member&group_by=key",
        "/api/logs/usage-stats?group_by=tag",
        "/api/logs/usage-stats?group_by=run",
        *(f"/api/{kind}/spend/summary" for kind in ("api-keys", "members", "workspaces")),
    ]
    return {path: answer(gateway, path) for path in paths}


def everything(gateway):
    """Return what the server answers about all that it has stored, by path, less what a later start changes."""
    eventually(lambda: gateway.http.get("/api/ledger/checkpoint").is_success)  # which waits for the journal
    log_types = ("endpoint", "mcp", "sdk")
    ids = [row["request_id"] for log_type in (*log_types, "audit") for row in rows_of(gateway, log_type)]
    jobs = [f"{runs.JOBS}/{job['job_id']}" for job in answer(gateway, runs.JOBS)["items"]]
    paths = [
        *(f"/api/logs?log_type={log_type}&page_size=200" for log_type in log_types),
        "/api/logs?content=marmalade",
        *(f"/api/logs/{each}{view}" for each in ids for view in ("", "/receipt")),
        *("/api/api-keys", "/api/members", "/api/workspaces", "/api/members/dana/tracing", "/api/runs/stopped"),
        *("/api/config/server/logging", "/api/ledger/key", "/api/ledger/consistency?from=3&to=20"),
        *("/v1/logs", "/v1/stats", "/v1/verify", "/v1/policies", "/v1/systems", "/sandbox/v1/jobs"),
        *(f"{job}{view}" for job in jobs for view in ("", "/events", "/artifacts", "/artifacts/manifest.json")),
    ]
    answers = {path: answer(gateway, path) for path in paths} | totals(gateway)
    for each in ids:
        del answers[f"/api/logs/{each}/receipt"]["proof"], answers[f"/api/logs/{each}/receipt"]["checkpoint"]
    for job in answers["/sandbox/v1/jobs"]["items"]:
        if job["status"] == "queued":
            del job["timings"]
    return answers
