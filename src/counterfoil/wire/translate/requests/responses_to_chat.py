"""A Responses request for a Chat provider."""

from counterfoil.wire.translate.requests.chat_body import ChatBody
from counterfoil.wire.translate.requests.conversation import text_part
from counterfoil.wire.translate.requests.fields import FieldReader
from counterfoil.wire.translate.requests.responses_items import add_item, set_format
from counterfoil.wire.translate.requests.responses_tools import choose_tool, offer_tools
from counterfoil.wire.translation import label

_OPTIONAL_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "user")


def fill(chat: ChatBody) -> None:
    request = chat.request
    request.refuse_any("previous_response_id", "conversation", "prompt", "background", "moderation")
    chat.limit_output("max_output_tokens")
    chat.set_effort(request.child("reasoning").text("effort"))
    text = request.child("text")
    set_format(chat, text.child("format"))
    accepted = chat.target.profile.accepted
    chat.settings |= request.copy(*accepted(*_OPTIONAL_FIELDS)) | text.copy(*accepted("verbosity"))
    if accepted("prompt_cache_options") and (options := request.child("prompt_cache_options").copy("mode", "ttl")):
        chat.settings["prompt_cache_options"] = options
    _note_storage(request)

    offer_tools(chat, request.children("tools"))
    chat.conversation.say("system", [text_part(request.text("instructions"))])
    if not request.raw.get("input"):
        raise request.malformed("input", "given")
    if isinstance(request.raw["input"], str):
        chat.conversation.say("user", [text_part(request.text("input"))])
    else:
        for item in request.children("input"):
            add_item(chat, item)
    choose_tool(chat)


def _note_storage(request: FieldReader) -> None:
    if request.flag("store"):
        request.notes.left_out("store")
    for wanted in request.texts("include"):
        if wanted != "reasoning.encrypted_content":
            request.notes.left_out(f"include {label(wanted)}")
