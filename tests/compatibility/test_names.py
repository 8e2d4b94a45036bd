"""No name that a release documented has disappeared. New names need no entry until they are released.

Each section is searched together with a made-up name, which must be the only one that is missed. So a search that
would accept anything fails too.
"""

import importlib
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import counterfoil_sdk
import pytest

from tests.compatibility import names
from tests.support.gateway import Gateway, config_for
from tests.support.otlp import Receiver
from tests.support.samples import CHAT, EMBEDDINGS
from tests.support.sidecar import Sidecar

DOCUMENTED = names.documented()
MADE_UP = "made_up_name"


def check(section, exists, made_up=(MADE_UP, "")):
    """`exists` takes a name and one of its parts, or "" for the name itself."""
    assert DOCUMENTED[section]
    missed = [entry for entry in [*DOCUMENTED[section], made_up] if not exists(*entry)]
    assert missed == [made_up], f"gone from [{section}]: {[' '.join(each) for each in missed if each != made_up]}"


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture(scope="module")
def gateway(provider_server, receiver, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("names"), config_for(provider_server.url), env=receiver.otlp_env) as running:
        yield running


@pytest.fixture(scope="module")
def document(gateway):
    return gateway.http.get("/openapi.json").json()


def test_commands_and_flags(tmp_path):
    install = Gateway(tmp_path, env={"COLUMNS": "200"})

    @cache
    def flags(command):
        program, *words = [*command.split(), "--help"]
        if program == "counterfoil":
            done = install.run(*words)
        else:
            path = Path(sys.executable).with_name(program)
            done = subprocess.run([path, *words], env=install.env, capture_output=True, text=True)
        return names.flags_in(done.stdout) if done.returncode == 0 else set()

    check("commands", lambda command, flag: (flag or "--help") in flags(command), ("counterfoil keys", "--made-up"))
    assert not flags(f"counterfoil keys {MADE_UP}")


def test_management_routes_and_their_query_parameters(document):
    operations = names.operations_in(document)

    def exists(route, parameter):
        return route in operations and parameter in ("", *names.query_parameters(operations[route], document))

    check("management routes", exists, ("GET /api/logs", MADE_UP))


def test_operation_ids(document):
    ids = {route: operation["operationId"] for route, operation in names.operations_in(document).items()}
    check("operation ids", lambda route, name: route in ids and name in ("", ids[route]), ("GET /api/logs", MADE_UP))


def test_schemas_and_their_fields(document):
    schemas = document["components"]["schemas"]
    check("schemas", lambda name, field: name in schemas and field in ("", *schemas[name].get("properties", ())))


def answer(server, route, **options):
    method, path = route.split()
    return server.http.request(method, re.sub(r"\{\w+\}", "x", path), **options)


def test_model_routes_and_others_outside_openapi(gateway):
    def exists(route, _):
        reply = answer(gateway, route, json={})
        return reply.status_code != 405 and "unknown_route" not in reply.text

    check("model routes", exists, (f"POST /v1/{MADE_UP}", ""))
    check("other routes", exists, (f"GET /{MADE_UP}", ""))


def test_console_routes(gateway):
    """Nobody is signed in, so a page that exists redirects or refuses, and changes nothing."""

    def exists(route, _):
        return answer(gateway, route, headers={"authorization": ""}).status_code not in (404, 405)

    check("console routes", exists, (f"POST /keys/{MADE_UP}", ""))


def test_sidecar_routes(tmp_path, provider):
    provider.replies(CHAT.reply)
    with Sidecar(tmp_path, provider) as sidecar:
        made_up = (f"POST /api/v1/{MADE_UP}", "")
        check("sidecar routes", lambda route, _: answer(sidecar, route, json=CHAT.request).is_success, made_up)


def test_settings(tmp_path):
    """The error about a table names its first unknown key. So if that is the last key, all before it are known."""

    def is_known(table, keys):
        config = f"[{table}]\n" + "".join(f"{key} = 0\n" for key in [*keys, "last_key"])
        return f"{table}.last_key" in Gateway(tmp_path, config).run("serve", "--port", "0").stderr

    @cache
    def all_are_known(table):
        return is_known(table, [key for name, key in DOCUMENTED["settings"] if name == table and key])

    def exists(table, key):
        return (key != MADE_UP and all_are_known(table)) or is_known(table, [key] if key else [])

    check("settings", exists, ("logging", MADE_UP))


def test_metrics_and_spans(gateway, provider, receiver):
    for sample in (CHAT, EMBEDDINGS):
        provider.script = sample.script
        gateway.row(sample.call(gateway))
    gateway.row(gateway.http.post("/v1/images/generations", json={"model": "dall-e-3", "prompt": "A cat"}))
    metrics = re.findall(r"^# TYPE (\w+)", gateway.http.get("/metrics").text, re.MULTILINE)
    check("metrics", lambda name, _: name in metrics)
    receiver.wait_for(name="POST /v1/images/generations")
    receiver.wait_for(3, type="generation")
    check("spans", lambda name, _: receiver.spans(name=name))


@pytest.mark.parametrize(
    "section", ["environment variables", "presets", "error codes", "edits", "headers", "spans of jobs", "job phases"]
)
def test_names_that_are_strings_in_the_source(section):
    check(section, lambda name, _: set(name.split(" + ")) <= names.strings_in_source())


def test_metadata_keys():
    known = names.strings_in_source() | names.fields_in_source()
    check("metadata keys", lambda name, part: (part or name) in known)


def test_error_types_of_jobs():
    """A job reports an error by its class name, unless the source gives it another."""
    known = names.strings_in_source() | names.classes_in_source()
    check("job error types", lambda name, _: name in known)


def test_exports_of_the_sdk():
    def exists(name, export):
        module = importlib.import_module(name)
        return not export or (export in module.__all__ and hasattr(module, export))

    check("SDK exports", exists, ("counterfoil_sdk", MADE_UP))


def test_methods_of_the_sdk():
    def exists(name, method):
        return not method or hasattr(getattr(counterfoil_sdk, name, None), method)

    check("SDK methods", exists, ("AuditClient", MADE_UP))


def test_settings_of_the_sdk():
    """A client refuses unknown settings by name, before it opens anything."""
    with pytest.raises(TypeError) as refusal:
        counterfoil_sdk.AuditClient(**{name: None for name, _ in [*DOCUMENTED["SDK settings"], (MADE_UP, "")]})
    check("SDK settings", lambda name, _: name not in re.findall(r"\w+", str(refusal.value)))
