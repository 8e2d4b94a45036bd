"""Chat messages as Anthropic's system blocks and turns."""

import base64
import re

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate.requests.fields import FieldReader
from counterfoil.wire.translate.tool_map import parsed_object, plain

Blocks = list[JsonObject]

CLAUDE_FORMAT = "anthropic-claude-v1"  # OpenRouter's label, which clients that keep `reasoning_details` know

_MAX_CALL_ID = 64
_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w=.-]+)*;base64,")


def read_turns(request: FieldReader) -> tuple[Blocks, list[JsonObject]]:
    system: Blocks = []
    turns: list[JsonObject] = []
    if not (messages := request.children("messages")):
        raise request.malformed("messages", "a list of one message or more")
    for message in messages:
        role, blocks = _read_message(message)
        if not blocks:
            continue
        if blocks[-1]["type"] not in ("thinking", "redacted_thinking"):
            blocks[-1] |= cache_marker(message)
        if role == "system" and not turns:
            system += blocks
            continue
        if role == "system":
            request.notes.changed("a later system message became user text")
            role, blocks = "user", [*_text("<system>"), *blocks, *_text("</system>")]
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    if system and not turns:
        request.notes.changed("system messages alone became user text")
        return [], [{"role": "user", "content": system}]
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")  # results must come first
    return system, turns


def cache_marker(holder: FieldReader) -> JsonObject:
    if marker := holder.child("prompt_cache_breakpoint"):
        marker.ignore("mode")
        return {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if marker.text("ttl") else {})}
    return holder.copy("cache_control")


def _read_message(message: FieldReader) -> tuple[str, Blocks]:
    message.refuse_any("audio", "function_call")
    content = [block | cache_marker(part) for part in message.parts("content") for block in _blocks(part)]
    match message.text("role"):
        case "system" | "developer":
            return "system", content
        case "user":
            return "user", content
        case "assistant":
            calls = [_tool_use(call) for call in message.children("tool_calls")]
            return "assistant", _thinking(message) + content + _text(message.text("refusal")) + calls
        case "tool":
            result: JsonObject = {"type": "tool_result", "tool_use_id": _call_id(message, "tool_call_id")}
            # Anthropic takes the marker on the result, and not inside it.
            for block in content:
                if "cache_control" in block:
                    result["cache_control"] = block.pop("cache_control")
            return "user", [result | {"content": content} if content else result]
        case "function":
            raise message.untranslatable("role", "function")
    raise message.malformed("role", "system, developer, user, assistant or tool")


def _thinking(message: FieldReader) -> Blocks:
    blocks = []
    for detail in message.children("reasoning_details"):
        detail.ignore("index", "id")
        is_claudes = detail.text("format") in ("", CLAUDE_FORMAT)
        if is_claudes and detail.type == "reasoning.text" and detail.text("signature"):
            blocks.append({"type": "thinking", "thinking": detail.text("text"), "signature": detail.text("signature")})
        elif is_claudes and detail.type == "reasoning.encrypted":
            blocks.append({"type": "redacted_thinking", "data": detail.text("data")})
        else:
            detail.leave_out()
    if blocks:
        message.ignore("reasoning_content", "reasoning")
    return blocks


def _tool_use(call: FieldReader) -> JsonObject:
    if call.type not in ("", "function"):
        raise call.untranslatable_type()
    call.ignore("index")
    function = call.child("function")
    function.ignore("parsed_arguments")
    if (arguments := parsed_object(function.text("arguments").strip() or "{}")) is None:
        call.notes.changed("tool arguments that are no JSON object were wrapped in one")
        arguments = {"arguments": function.text("arguments")}
    block = {"type": "tool_use", "id": _call_id(call, "id"), "name": function.needed("name"), "input": arguments}
    return block | cache_marker(call)


def _call_id(holder: FieldReader, name: str) -> str:
    return plain(holder.needed(name), _MAX_CALL_ID)


def _blocks(part: FieldReader) -> Blocks:
    match part.type:
        case "text" | "refusal":
            return _text(part.text(part.type))
        case "image_url":
            is_bare = isinstance(part.raw.get("image_url"), str)
            url = part.text("image_url") if is_bare else part.child("image_url").needed("url")
            return [{"type": "image", "source": _source(url)}]
        case "file":
            (file := part.child("file")).refuse_any("file_id")
            title = {"title": name} if (name := file.text("filename")) else {}
            return [{"type": "document", "source": _document_source(file)} | title]
        case "input_audio" | "audio_url" | "video_url":
            raise part.untranslatable_type()
    part.leave_out()
    return []


def _document_source(file: FieldReader) -> JsonObject:
    data = file.needed("file_data")
    source = _source(data if ":" in data[:8] else f"data:application/pdf;base64,{data}")
    if not source.get("media_type", "").startswith("text/"):
        return source
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(source["data"]).decode()}
    except ValueError:
        raise file.malformed("file_data", "UTF-8 text in base64") from None


def _source(url: str) -> JsonObject:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _text(text: str) -> Blocks:
    """Anthropic refuses a blank text block."""
    return [{"type": "text", "text": text}] if text.strip() else []
