"""Reads the `[mcp_servers.NAME]` tables."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from counterfoil.config.checks import is_http_url, required_key, required_keys, required_secret
from counterfoil.config.toml import Ascii, Count, Seconds, SettingError, Text, as_table, read_table
from counterfoil.config.types import McpServer
from counterfoil.core.files import resolve_path

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_Variable = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,127}\Z")]
_Header = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")]
_ONLY_WITH = {
    "url": ("api_key_env", "headers", "headers_env"),
    "command": ("env", "env_from", "cwd", "max_processes", "idle_seconds"),
}


class _ServerTable(Struct):
    url: Annotated[str, Meta(description='a URL in quotes, such as "http://127.0.0.1:9000/mcp"')] = ""
    api_key_env: Annotated[_Variable, Meta(description="the name of the environment variable that holds the key")] = ""
    headers: Annotated[
        dict[_Header, Ascii], Meta(description='a table of headers in plain ASCII, such as { X-Team = "evals" }')
    ] = {}
    headers_env: Annotated[
        dict[_Header, _Variable], Meta(description='a table of headers and variables, such as { X-Key = "DOCS_KEY" }')
    ] = {}
    command: Annotated[
        tuple[Text, ...],
        Meta(min_length=1, description='a list of a program and its arguments, such as ["uvx", "mcp-server-time"]'),
    ] = ()
    env: Annotated[
        dict[_Variable, Text], Meta(description='a table of variables with values in quotes, such as { TZ = "UTC" }')
    ] = {}
    env_from: Annotated[
        dict[_Variable, _Variable],
        Meta(description='a table of its variables and the gateway\'s, such as { TOKEN = "GITHUB_TOKEN" }'),
    ] = {}
    cwd: Annotated[Text, Meta(description="the path of a directory, in quotes")] = ""
    timeout_seconds: Seconds = McpServer.timeout_seconds
    max_message_bytes: Count = McpServer.max_message_bytes
    max_processes: Count = McpServer.max_processes
    idle_seconds: Seconds = McpServer.idle_seconds


def read_mcp_servers(value: object, directory: Path, env: Mapping[str, str]) -> tuple[McpServer, ...]:
    return tuple(_server(name, table, directory, env) for name, table in as_table(value, ("mcp_servers",)).items())


def _server(name: str, value: object, directory: Path, env: Mapping[str, str]) -> McpServer:
    path = ("mcp_servers", name)
    if not _NAME.fullmatch(name):
        raise SettingError(path, "a name goes into a URL, so it must be up to 64 letters, digits, dots, dashes and _")
    if "args" in as_table(value, path):
        raise SettingError((*path, "args"), 'arguments go into the command, as in command = ["uvx", "mcp-server-time"]')
    table = read_table(value, _ServerTable, path)
    if bool(table.url) == bool(table.command):
        raise SettingError(path, "needs either a url or a command")
    other = "command" if table.url else "url"
    for key in _ONLY_WITH[other]:
        if key in as_table(value, path):
            raise SettingError((*path, key), f"is only for a server with a {other}")
    url = table.url.strip()
    if table.url and (not is_http_url(url) or "@" in urlsplit(url).netloc):
        raise SettingError((*path, "url"), "must be an http or https URL with no password. A key goes in api_key_env")
    if table.command and not table.command[0]:
        raise SettingError((*path, "command"), "must start with a program")

    secret_headers = required_keys(env, table.headers_env, (*path, "headers_env"))
    if table.api_key_env:
        secret_headers["authorization"] = f"Bearer {required_key(env, table.api_key_env, (*path, 'api_key_env'))}"
    # A header takes one line of ASCII. A process takes anything, such as a private key.
    secret_env = {
        key: required_secret(env.get(name, "").strip(), name, (*path, "env_from", key))
        for key, name in table.env_from.items()
    }
    return McpServer(
        name,
        url=url or None,
        headers={key.lower(): text for key, text in (table.headers | secret_headers).items()},
        command=table.command,
        env=table.env | secret_env,
        cwd=resolve_path(table.cwd, directory) if table.command else None,
        secrets=_secret_forms(secret_headers.values(), secret_env.values()),
        timeout_seconds=table.timeout_seconds,
        max_message_bytes=table.max_message_bytes,
        max_processes=table.max_processes,
        idle_seconds=table.idle_seconds,
    )


def _secret_forms(headers: Iterable[str], variables: Iterable[str]) -> tuple[str, ...]:
    """Return each secret as it may be echoed: without a header's scheme, and both plain and escaped as JSON."""
    secrets = *(text.split(maxsplit=1)[-1] for text in headers), *variables
    forms = dict.fromkeys(form for secret in secrets for form in (json.dumps(secret)[1:-1], secret))
    return tuple(sorted(forms, key=len, reverse=True))  # longest first, since one may contain another
