"""A Messages request for a Chat provider."""

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate.requests.chat_body import ChatBody
from counterfoil.wire.translate.requests.fields import FieldReader
from counterfoil.wire.translate.requests.messages_blocks import add_blocks, offer_tool
from counterfoil.wire.translate.tool_map import Tool

_MAX_USER_ID = 64


def fill(chat: ChatBody) -> None:
    request = chat.request
    request.refuse_any("container", "mcp_servers")
    for tool in request.children("tools"):
        offer_tool(chat, tool)
    add_blocks(chat, "system", request.parts("system"))
    if not (messages := request.children("messages")):
        raise request.malformed("messages", "a list of one message or more")
    for message in messages:
        if (role := message.text("role")) not in ("user", "assistant", "system"):
            raise message.malformed("role", "user, assistant or system")
        add_blocks(chat, role, message.parts("content"))
    if messages[-1].text("role") == "assistant":
        chat.notes.changed("a last assistant message is history, which the model may not continue")

    chat.limit_output("max_tokens")
    if stops := request.texts("stop_sequences"):
        chat.settings["stop"] = stops
    _choose_tool(chat, request.child("tool_choice"))
    output = request.child("output_config")
    chat.set_effort(_effort(request.child("thinking"), output))
    if form := output.child("format") or request.child("output_format"):
        chat.settings["response_format"] = _response_format(form)
    chat.settings |= request.copy(*chat.target.profile.accepted("cache_control", "top_k"))
    if chat.target.profile.accepted("user") and (user := request.child("metadata").text("user_id")):
        if len(user) <= _MAX_USER_ID:
            chat.settings["user"] = user
        else:
            chat.notes.left_out("metadata.user_id")


def _choose_tool(chat: ChatBody, choice: FieldReader) -> None:
    if choice.type not in ("", "auto", "any", "none", "tool"):
        raise choice.untranslatable_type()
    mode = "required" if choice.type in ("any", "tool") else choice.type
    chat.choose(mode, parallel=not choice.flag("disable_parallel_tool_use"))
    if choice.type == "tool":
        chat.force(Tool(choice.needed("name")))


def _effort(thinking: FieldReader, output: FieldReader) -> str:
    if thinking.type == "disabled":
        # Few providers take the effort "none".
        thinking.leave_out()
        return ""
    if effort := output.text("effort"):
        return effort
    if (budget := thinking.count("budget_tokens")) is None:
        return "medium" if thinking else ""
    thinking.notes.changed("thinking.budget_tokens became a reasoning effort")
    return "low" if budget < 4096 else "medium" if budget < 16384 else "high"


def _response_format(form: FieldReader) -> JsonObject:
    if form.type != "json_schema":
        raise form.untranslatable_type()
    schema = form.mapping("schema")
    is_strict = _requires_everything(schema)
    if not is_strict:
        form.notes.changed("an output schema with optional or open fields is not strict")
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema, "strict": is_strict}}


def _requires_everything(schema: JsonObject) -> bool:
    """OpenAI's strict mode refuses any other schema."""
    pending: list[object] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            if node.get("type") == "object":
                names, required = node.get("properties", {}), node.get("required", [])
                is_whole = isinstance(names, dict) and isinstance(required, list) and len(required) == len(names)
                if not is_whole or node.get("additionalProperties") is not False:
                    return False
    return True
