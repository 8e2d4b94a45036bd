"""The tools of a Responses request as Chat functions."""

from counterfoil.wire.translate.requests.chat_body import ChatBody
from counterfoil.wire.translate.requests.fields import FieldReader
from counterfoil.wire.translate.tool_map import Tool

TOOL_SEARCH = Tool("tool_search", kind="tool_search")

# The client runs these, but only OpenAI's models know their schemas.
_BUILT_IN_CLIENT_TOOLS = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")


def offer_tools(chat: ChatBody, tools: list[FieldReader], namespace: str = "", preface: str = "") -> list[str]:
    """Gives the functions' names. A namespace's description is the `preface` of its first tool."""
    names = []
    for tool in tools:
        description = "\n\n".join(filter(None, (preface, tool.text("description"))))
        preface = ""
        match tool.type:
            case "namespace":
                names += offer_tools(chat, tool.children("tools"), tool.needed("name"), description)
                continue
            case "function":
                schema = tool.mapping("parameters")
                offered = chat.toolbox.offer(named(tool, namespace), description, schema, strict=tool.flag("strict"))
            case "custom":
                text = {"type": "string", "description": _describe_input(tool.child("format"))}
                schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
                offered = chat.toolbox.offer(named(tool, namespace), description, schema)
            case "tool_search" if tool.text("execution") == "client":
                offered = chat.toolbox.offer(TOOL_SEARCH, description, tool.mapping("parameters"))
            case kind if kind in _BUILT_IN_CLIENT_TOOLS:
                raise tool.untranslatable_type()
            case _:
                tool.leave_out()
                continue
        names.append(offered["function"]["name"])
    return names


def named(tool: FieldReader, namespace: str = "") -> Tool:
    """The tool that a definition, a call or a choice names."""
    name, namespace = tool.needed("name"), tool.text("namespace") or namespace
    return Tool(name, namespace, "custom" if tool.type.startswith("custom") else "function")


def _describe_input(form: FieldReader) -> str:
    plain = "The tool's whole input, as raw text."
    if form.type != "grammar":
        return plain
    form.notes.changed("a custom tool's grammar is described, not enforced")
    return f"{plain} It must match this {form.text('syntax')} grammar:\n{form.text('definition')}"


def choose_tool(chat: ChatBody) -> None:
    request = chat.request
    parallel = request.flag("parallel_tool_calls")
    if not isinstance(request.raw.get("tool_choice"), dict):
        chat.choose(request.text("tool_choice"), parallel)
        return
    choice = request.child("tool_choice")
    if choice.type == "allowed_tools":
        listed = [tool for tool in choice.children("tools") if tool.type in ("function", "custom")]
        allowed = {chat.toolbox.name_of(named(tool)) for tool in listed}
        chat.toolbox.offered = {name: tool for name, tool in chat.toolbox.offered.items() if name in allowed}
        chat.choose(choice.text("mode"), parallel)
    elif choice.type in ("function", "custom"):
        chat.choose("required", parallel)
        chat.force(named(choice))
    else:
        raise choice.untranslatable_type()
