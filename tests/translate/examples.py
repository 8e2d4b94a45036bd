"""One request of each protocol that uses most of what can be carried."""

from counterfoil.wire.messages.search import EXTRACT_MARK

FOUND = {"type": "web_search_result", "title": "Owls", "url": "https://owls.example"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}
PNG = "data:image/png;base64,cG5n"
PDF = "data:application/pdf;base64,cGRm"
MARK = {"cache_control": {"type": "ephemeral"}}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}}
PDF_BLOCK = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "cGRm"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": PNG}}
PDF_PART = {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def says(role, *content):
    return {"role": role, "content": list(content)}


def chat_call(call_id, name, arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


MESSAGES = {
    "system": [text("Be brief.") | MARK],
    "messages": [
        says("user", text("Look."), PDF_BLOCK),
        says(
            "assistant",
            {"type": "thinking", "thinking": "Hm.", "signature": "of-claude"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {
                "type": "web_search_tool_result",
                "tool_use_id": "s",
                "content": [FOUND | {"encrypted_content": f"{EXTRACT_MARK}They hoot."}],
            },
            {"type": "tool_use", "id": "a", "name": "look", "input": {}},
            {"type": "tool_use", "id": "b", "name": "look", "input": {}},
        ),
        says(
            "user",
            {"type": "tool_result", "tool_use_id": "b", "content": "No file.", "is_error": True},
            {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE_BLOCK]},
        ),
        {"role": "system", "content": "Hurry."},
    ],
    "tools": [{"name": "look", "input_schema": SCHEMA}, {"type": "web_fetch_20250910", "name": "web_fetch"}],
    "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["END"],
    "temperature": 0.5,
    "top_k": 5,
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {
            "type": "additional_tools",
            "tools": [{"type": "namespace", "name": "fs", "tools": [{"type": "custom", "name": "patch"}]}],
        },
        says("developer", text("Be kind.", "input_text")),
        says("user", {"type": "input_image", "image_url": PNG}, {"type": "input_file", "file_data": PDF}),
        {"type": "web_search_call", "id": "s", "action": {"query": "owls", "sources": [{"url": "u"}]}},
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "encrypted_content": "of-openai"},
        {"type": "custom_tool_call", "call_id": "a", "namespace": "fs", "name": "patch", "input": "+x"},
        {"type": "function_call", "call_id": "b", "name": "look", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Patched."},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Go on."}]},
    ],
    "tools": [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": True}, {"type": "web_search"}],
    "tool_choice": {"type": "custom", "namespace": "fs", "name": "patch"},
    "text": {"format": {"type": "json_schema", "name": "out", "schema": SCHEMA}},
    "reasoning": {"effort": "xhigh"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "max_output_tokens": 50,
}
CHAT = {
    "messages": [
        says("developer", text("Be brief.") | MARK),
        says("user", IMAGE_PART | {"prompt_cache_breakpoint": {"mode": "explicit"}}, PDF_PART),
        {"role": "assistant", "content": "", "tool_calls": [chat_call("a", "look", '{"a":"x"}')]},
        {"role": "system", "content": "Hurry."},
        {"role": "tool", "tool_call_id": "a", "content": [IMAGE_PART]},
    ],
    "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": SCHEMA}},
    "stop": "END",
    "temperature": 1.5,
    "seed": 7,
}
EXAMPLES = {"messages": MESSAGES, "responses": RESPONSES, "chat": CHAT}
