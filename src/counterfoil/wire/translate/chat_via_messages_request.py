"""Translates a Chat request for a Messages provider."""

import base64
import re
from types import MappingProxyType

from counterfoil.wire.jsontext import MAX_VALUES, JsonObject, as_object, as_objects, as_text, has_too_many_values
from counterfoil.wire.output_limit import MIN_THINKING
from counterfoil.wire.translate.fields import FieldReader
from counterfoil.wire.translate.tool_map import object_schema, parse_object, sanitize
from counterfoil.wire.translation import TargetModel

_THINKING_BUDGETS = MappingProxyType(
    {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 32768, "max": 32768}
)
_CHOICES = MappingProxyType({"": "auto", "auto": "auto", "none": "none", "required": "any"})
_JSON_ONLY = "Answer with one JSON object and nothing else, without a code fence."
Blocks = list[JsonObject]
CLAUDE_FORMAT = "anthropic-claude-v1"  # OpenRouter's label, which clients that keep `reasoning_details` know
_MAX_CALL_ID = 64
_DATA_URL = re.compile(r"data:([\w.+/-]+)(?:;[\w=.-]+)*;base64,")


def build_body(request: FieldReader, target: TargetModel) -> JsonObject:
    """Return the Messages body for a Chat request."""
    _refuse_unsupported(request)
    system, messages = _read_turns(request)
    limits = [request.count("max_completion_tokens"), request.count("max_tokens"), target.usual_limit]
    limit = target.clamp_limit(next(filter(None, limits), 1), request.notes)
    body: JsonObject = {"model": target.model, "max_tokens": limit, "messages": messages}
    body |= request.copy("cache_control") | _tools(request)
    if request.flag("stream"):
        body["stream"] = True
    if stops := request.texts("stop"):
        body["stop_sequences"] = [stop for stop in stops if stop.strip()]
        if body["stop_sequences"] != stops:
            request.notes.left_out("stop sequences of white space")
    if user := request.text("safety_identifier") or request.text("user"):
        body["metadata"] = {"user_id": user}

    form = request.child("response_format")
    if form.type == "json_schema":
        (schema := form.child("json_schema")).ignore("name", "strict")
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema.mapping("schema")}}
    elif form.type == "json_object":
        request.notes.changed("response_format json_object became an instruction")
        system.append({"type": "text", "text": _JSON_ONLY})
    elif form.type not in ("", "text"):
        raise form.untranslatable_type()
    if system:
        body["system"] = system

    _set_thinking(request, target, body)
    if target.profile.takes_sampling and body.get("thinking", {}).get("type") in (None, "disabled"):
        body |= _sampling(request)
    return body


def _refuse_unsupported(request: FieldReader) -> None:
    request.refuse_any("audio", "functions", "function_call", "logprobs", "top_logprobs", "moderation")
    if request.take("web_search_options") is not None:
        raise request.untranslatable("web_search_options")
    if (request.count("n") or 1) > 1:
        raise request.untranslatable("n", "more than one answer")
    if set(request.texts("modalities")) - {"text"}:
        raise request.untranslatable("modalities", "output other than text")
    calls = [
        call for message in as_objects(request.raw.get("messages")) for call in as_objects(message.get("tool_calls"))
    ]
    if has_too_many_values(*(as_text(as_object(call.get("function")).get("arguments")) for call in calls)):
        raise request.untranslatable("messages", f"tool arguments with over {MAX_VALUES:,} JSON values")


def _tools(request: FieldReader) -> JsonObject:
    tools = [_tool(tool) for tool in request.children("tools")]
    is_object = isinstance(request.raw.get("tool_choice"), dict)
    given = request.child("tool_choice") if is_object else None
    choice: JsonObject
    if given is None:
        choice = _mode(request, "tool_choice")
    elif given.type == "allowed_tools":
        allowed = given.child("allowed_tools")
        names = {tool.child("function").text("name") for tool in allowed.children("tools") if tool.type}
        tools, choice = [tool for tool in tools if tool["name"] in names], _mode(allowed, "mode")
    elif given.type == "function":
        choice = {"type": "tool", "name": given.child("function").required("name")}
    else:
        raise given.untranslatable_type()
    if request.flag("parallel_tool_calls") is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    if not tools and choice["type"] in ("any", "tool"):
        raise request.malformed("tools", "given where `tool_choice` asks for a call")
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _mode(parent: FieldReader, name: str) -> JsonObject:
    if parent.text(name) not in _CHOICES:
        raise parent.malformed(name, "auto, none or required")
    return {"type": _CHOICES[parent.text(name)]}


def _tool(tool: FieldReader) -> JsonObject:
    if tool.type not in ("", "function"):
        raise tool.untranslatable_type()
    function = tool.child("function")
    made = {"name": function.required("name"), "input_schema": object_schema(function.mapping("parameters"))}
    strict = {"strict": True} if function.flag("strict") else {}
    return made | function.copy("description") | strict | _cache_marker(tool)


def _set_thinking(request: FieldReader, target: TargetModel, body: JsonObject) -> None:
    if thinking := request.mapping("thinking"):
        body["thinking"] = thinking
        return
    effort = request.text("reasoning_effort") or request.child("reasoning").text("effort")
    if effort == "none":
        body["thinking"] = {"type": "disabled"}
    elif not effort:
        return
    elif effort not in _THINKING_BUDGETS:
        raise request.untranslatable("reasoning_effort", "an unknown level")
    elif obstacle := _obstacle_to_thinking(target, body):
        request.notes.left_out(f"reasoning_effort, because of {obstacle}")
    elif target.profile.thinks_adaptively:
        body["thinking"] = {"type": "adaptive", "display": "summarized"}
        body.setdefault("output_config", {})["effort"] = "low" if effort == "minimal" else effort
    else:
        budget = max(min(_THINKING_BUDGETS[effort], body["max_tokens"] // 2), MIN_THINKING)
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}


def _obstacle_to_thinking(target: TargetModel, body: JsonObject) -> str:
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        return "a forced tool call"
    if target.profile.thinks_adaptively:
        return ""
    if body["max_tokens"] <= MIN_THINKING:
        return "a low output limit"
    # A turn that is under way must have begun with signed thinking, which most Chat clients do not send back.
    opening = None
    for message in reversed(body["messages"]):
        if message["role"] == "assistant":
            opening = message["content"][0]["type"]
        elif message["content"][0]["type"] != "tool_result":
            break
    return "" if opening in (None, "thinking", "redacted_thinking") else "a turn without its reasoning_details"


def _sampling(request: FieldReader) -> JsonObject:
    """Return sampling fields that Claude accepts: a temperature up to 1, and never together with `top_p`."""
    sampling = request.copy("temperature", "top_k")
    if (temperature := sampling.get("temperature")) is None:
        return sampling | request.copy("top_p")
    if isinstance(temperature, int | float) and temperature > 1:
        request.notes.changed("temperature was lowered to 1")
        sampling["temperature"] = 1
    return sampling


def _read_turns(request: FieldReader) -> tuple[Blocks, list[JsonObject]]:
    system: Blocks = []
    turns: list[JsonObject] = []
    if not (messages := request.children("messages")):
        raise request.malformed("messages", "a list of one message or more")
    for message in messages:
        role, blocks = _read_message(message)
        if not blocks:
            continue
        if blocks[-1]["type"] not in ("thinking", "redacted_thinking"):
            blocks[-1] |= _cache_marker(message)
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


def _cache_marker(parent: FieldReader) -> JsonObject:
    if marker := parent.child("prompt_cache_breakpoint"):
        marker.ignore("mode")
        return {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if marker.text("ttl") else {})}
    return parent.copy("cache_control")


def _read_message(message: FieldReader) -> tuple[str, Blocks]:
    message.refuse_any("audio", "function_call")
    content = [block | _cache_marker(part) for part in message.parts("content") for block in _blocks(part)]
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
    if (arguments := parse_object(function.text("arguments").strip() or "{}")) is None:
        call.notes.changed("tool arguments that are no JSON object were wrapped in one")
        arguments = {"arguments": function.text("arguments")}
    block = {"type": "tool_use", "id": _call_id(call, "id"), "name": function.required("name"), "input": arguments}
    return block | _cache_marker(call)


def _call_id(parent: FieldReader, name: str) -> str:
    return sanitize(parent.required(name), _MAX_CALL_ID)


def _blocks(part: FieldReader) -> Blocks:
    match part.type:
        case "text" | "refusal":
            return _text(part.text(part.type))
        case "image_url":
            is_bare = isinstance(part.raw.get("image_url"), str)
            url = part.text("image_url") if is_bare else part.child("image_url").required("url")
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
    data = file.required("file_data")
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
    """Return a text block, or none for blank text, which Anthropic refuses."""
    return [{"type": "text", "text": text}] if text.strip() else []
