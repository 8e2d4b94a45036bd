"""`counterfoil-sdk explain`: matches a text to an exported record. It works offline, and never prints the text."""

import hashlib
import json
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from counterfoil_sdk.audit.client import build_scanner
from counterfoil_sdk.audit.extraction import answer_text, stream_text
from counterfoil_sdk.audit.values import PLAIN, SALTED, canonical, commit, key_files, prompt_text, read_key, read_salts
from counterfoil_sdk.cli.terminal import say
from counterfoil_sdk.files import read_user_text
from counterfoil_sdk.rules import RULESET_VERSION, Scanner, ruleset_hash
from counterfoil_sdk.settings import Settings, load_settings

Record = dict[str, Any]
HASHES = {"prompt": "prompt_hash", "answer": "response_hash"}
UNKEYED = "sha256-legacy"


class Unprovable(ValueError):
    """Something that the proof needs is missing, so the text is neither confirmed nor ruled out."""


class Form(NamedTuple):
    """One way to read a saved file, such as without its final newline, or as JSON."""

    name: str
    value: Any
    encoded: str


def run(arguments: Namespace) -> int:
    """Prove that a text is the one that an exported record commits to, and show the rules that it hits."""
    files = {"prompt": arguments.prompt_file, "answer": arguments.answer_file}
    forms = {part: read_forms(path) for part, path in files.items() if path}
    if not forms:
        raise ValueError("give --prompt-file, --answer-file or both")
    settings = load_settings({"salt_sidecar": arguments.salt_sidecar})
    records, has_more = _records(arguments.export, arguments.event_id)
    keys, scanner = _keys(settings, arguments.commitment_key_file), build_scanner(settings)
    salted = {str(record.get("event_id")) for record in records if record.get("commitment_alg") == SALTED}
    salts = read_salts(settings.salt_sidecar, salted) if salted and settings.salt_sidecar else {}
    results, errors = [], []
    for record in records:
        try:
            matches = _matches(record, forms, keys, salts)
        except Unprovable as error:
            errors.append(error)
            continue
        if arguments.event_id or all(matches.values()):
            results.append(_result(record, matches, scanner))
    if errors and not results:
        raise errors[0]
    if has_more and not results:
        raise Unprovable(f"no record of {arguments.export} matches, but more follow: try the export at its `page.next`")
    proved = bool(results) and all(result["match"] for result in results)
    if arguments.json:
        print(json.dumps({"version": 1, "match": proved, "records": results}, indent=2))
    else:
        _print(results, len(records))
        for part in forms:
            if not proved and re.search("[\udc80-\udcff]", forms[part][0].value):
                say(f"{files[part]} is not UTF-8. If it holds text, save it as UTF-8 and try again.")
    return 0 if proved else 1


def _records(path: Path, event_id: str | None) -> tuple[list[Record], bool]:
    """Return the records to try, and whether a later page of the export could hold a match."""
    try:
        export = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}): export with format=json") from None
    logs = export.get("logs") if isinstance(export, dict) else None
    if not isinstance(logs, list) or not all(isinstance(record, dict) for record in logs):
        raise ValueError(f"{path} is not an export: it has no list of records under `logs`")
    if event_id is None:
        return logs, isinstance(page := export.get("page"), dict) and page.get("complete") is False
    if not (found := [record for record in logs if str(record.get("event_id")).lower() == event_id.strip().lower()]):
        raise ValueError(f"{path} has no record {event_id}: it may be on another page of the export")
    return found, False


def _keys(settings: Settings, chosen: Path | None) -> list[str]:
    """Return the keys that a client with these settings could have used."""
    if chosen:
        return [read_key(chosen)]
    if settings.commitment_key:
        return [settings.commitment_key]
    stored = (read_key(path) for path in key_files(settings) if path.is_file() and path.stat().st_size)
    # The first release hashed with the API key if the key file was unusable.
    return [key for key in (*stored, settings.api_key) if key]


def _matches(
    record: Record, forms: dict[str, list[Form]], keys: list[str], salts: dict[str, str]
) -> dict[str, Form | None]:
    event_id, algorithm = str(record.get("event_id")), record.get("commitment_alg") or UNKEYED
    if algorithm not in (PLAIN, SALTED, UNKEYED):
        raise Unprovable(f"record {event_id} uses the unknown algorithm {algorithm}")
    if algorithm != UNKEYED and not keys:
        raise Unprovable("there is no commitment key: give --commitment-key-file, or set COUNTERFOIL_COMMITMENT_KEY")
    if algorithm == SALTED and event_id not in salts:
        raise Unprovable(f"record {event_id} is salted: give the --salt-sidecar that holds its salt")
    tried: list[str | None] = [None] if algorithm == UNKEYED else [*keys]
    matches = {}
    for part, each in forms.items():
        attempts = (find_match(each, record.get(HASHES[part]), key, salts.get(event_id)) for key in tried)
        matches[part] = next(filter(None, attempts), None)
    return matches


def _result(record: Record, matches: dict[str, Form | None], scanner: Scanner) -> dict[str, Any]:
    metadata = record["event_metadata"] if isinstance(record.get("event_metadata"), dict) else {}
    result = {name: record.get(name) for name in ("event_id", "seq", "event_type", "policy_tag", "commitment_alg")}
    result["match"] = all(matches.values())
    result["recorded"] = {name: metadata.get(name) for name in ("decision", "policy_rules", "ruleset_version")}
    result["ruleset_version"] = RULESET_VERSION
    result["same_ruleset"] = metadata["ruleset_hash"] == ruleset_hash() if "ruleset_hash" in metadata else None
    for part, form in matches.items():
        result[part] = {"match": False}
        if form:
            result[part] = {"match": True, "form": form.name, "rules": _rules(part, form.value, record, scanner)}
    return result


def _rules(part: str, value: Any, record: Record, scanner: Scanner) -> list[str]:
    tag = str(record.get("policy_tag"))
    if part == "prompt":
        return list(scanner.prompt(prompt_text(value), tag).rules)
    streamed = isinstance(value, list) and record.get("event_type") not in ("interaction", "response_blocked")
    return list(scanner.answer(stream_text(value) if streamed else answer_text(value), tag).rules)


def _print(results: list[dict[str, Any]], searched: int) -> None:
    for result in results:
        say("Record {event_id}: seq {seq}, {event_type}, policy {policy_tag}, {commitment_alg}".format_map(result))
        for part in [part for part in HASHES if part in result]:
            if result[part]["match"]:
                say(f"  {part}: MATCH, as {result[part]['form']}")
                say(f"    rules that it hits: {', '.join(result[part]['rules']) or 'none'}")
            else:
                say(f"  {part}: NO MATCH. The text differs, or the record was made with another key")
        recorded = result["recorded"]
        if recorded["decision"] or recorded["policy_rules"]:
            rules = recorded["policy_rules"]
            listed = ", ".join(map(str, rules)) if isinstance(rules, list) else rules
            say(f"  recorded: {recorded['decision'] or 'no decision'}, with rules: {listed or 'none'}")
        if result["same_ruleset"] is False:
            say(f"  The record's ruleset ({recorded['ruleset_version']}) is not the one used here ({RULESET_VERSION}).")
    if results:
        say("The chain was not checked: `counterfoil verify` does that.")
    else:
        say(f"NO MATCH among {searched:,} records. The text differs, if only by a space, or the key does.")


def read_forms(path: Path) -> list[Form]:
    """Return a file's forms: exactly as it is, then without what an editor may have added, then as JSON."""
    forms: dict[str, Form] = {}
    for name, value in _readings(read_user_text(path, "surrogateescape")):
        encoded = canonical(value)
        forms.setdefault(encoded, Form(name, value, encoded))
    return list(forms.values())


def find_match(forms: list[Form], digest: object, key: str | None, salt: str | None) -> Form | None:
    """Return the form that has this hash, if any. With no key, it is the plain SHA-256 of older clients."""
    for form in forms:
        actual = hashlib.sha256(form.encoded.encode()).hexdigest() if key is None else commit(key, form.encoded, salt)
        if actual == str(digest).lower():
            return form
    return None


def _without_blank_end(text: str) -> str:
    line_end = text.find("\n", len(text.rstrip()))
    return text if line_end < 0 else text[: line_end + 1]


_EDITS: tuple[tuple[str, Callable[[str], str]], ...] = (
    ("without its byte order mark", lambda each: each.removeprefix("\ufeff")),
    ("with CRLF read as LF", lambda each: each.replace("\r\n", "\n")),
    ("without the blank lines at its end", _without_blank_end),
    ("without its final newline", lambda each: each[:-2] if each.endswith("\r\n") else each.removesuffix("\n")),
)


def _readings(text: str) -> Iterator[tuple[str, Any]]:
    texts: list[tuple[list[str], str]] = [([], text)]
    for name, undo in _EDITS:
        texts += [([*changes, name], new) for changes, each in texts if (new := undo(each)) != each]
    for changes, each in sorted(texts, key=lambda entry: len(entry[0])):
        yield f"the text {', '.join(changes) or 'exactly as it is'}", each
    with suppress(ValueError, RecursionError):  # then it is only text
        value = json.loads(text.removeprefix("\ufeff"))
        canonical(value)
        yield "the JSON value", value
        if isinstance(value, list) and all(isinstance(chunk, str) for chunk in value):
            yield "the JSON list of chunks, joined", "".join(value)
