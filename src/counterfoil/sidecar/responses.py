"""Reads the provider's response, and builds the one that the agent gets."""

from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import JSON, error_headers
from counterfoil.gateway.request_info import RawHeaders
from counterfoil.gateway.types import CallResult
from counterfoil.records.privacy import PrivacyFilter
from counterfoil.sidecar.inference import Inference
from counterfoil.wire import jsontext, sse
from counterfoil.wire.chat import CHAT
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object, as_objects, as_text

Response = tuple[int, RawHeaders, bytes]

_MAX_RAW_TEXT = 4096


def read_response(result: CallResult, inference: Inference, privacy: PrivacyFilter) -> HttpError | None:
    """Fill in `inference` from the result. Return the error to send instead of the response, if there is one."""
    record, received = result.record, result.response
    assert record is not None
    if received is None or received.status is None:
        if record.outcome == "interrupted" or record.status_code == 504:
            inference.cost = record.cost.amount  # an estimate: the provider has the call, and may finish it
        retry = {"x-should-retry": "false"} if record.status_code == 429 else {}
        status = 502 if record.status_code == 504 else record.status_code
        return HttpError(status, record.metadata["error_code"], record.error_message or "", headers=retry)
    inference.status, meter = received.status, received.meter
    inference.cost = meter.reported_cost or 0  # an unusable response is billed too
    try:
        response = inference.response = jsontext.load_object(privacy.without_secrets(received.body))
    except BadJson:
        inference.response = as_raw_text(privacy, received.body)
        return HttpError(
            502, "provider_bad_reply", f"The provider's response (status {inference.status}) is not a JSON object."
        )
    inference.error = _find_error(response) or (record.error_message if record.outcome != "success" else None)
    if not _has_valid_usage(response):
        return HttpError(502, "provider_bad_reply", "The usage in the provider's response cannot be read.")
    if meter.usage or meter.reported_cost is not None or not inference.error:
        inference.usage = record.usage or inference.usage
        inference.cost = record.cost.amount if meter.reported_cost is None else meter.reported_cost
    if record.metadata.get("error_code"):
        return HttpError(502, "provider_bad_reply", record.error_message or "")
    inference.is_completed = inference.status < 400
    return None


def build_response(result: CallResult, request: JsonObject, *, is_chat: bool) -> Response:
    response = result.response
    assert response is not None
    status, headers = response.status or 200, [header for header in response.headers if header[0] != JSON[0]]
    if status >= 400 or not is_chat or request.get("stream") is not True:
        return status, [*headers, JSON], response.body
    return status, [*headers, sse.CONTENT_TYPE], b"".join(CHAT.restream(jsontext.load_object(response.body), request))


def as_raw_text(privacy: PrivacyFilter, body: bytes) -> JsonObject:
    return {"raw_text": privacy.text(body[: 8 * _MAX_RAW_TEXT].decode(errors="replace"))[:_MAX_RAW_TEXT]}


def error_response(error: HttpError) -> Response:
    return error.status, error_headers(error), jsontext.dumps({"detail": error.message})


def _find_error(response: JsonObject) -> str | None:
    """Return the message of an error in the response, even one that comes with partial output."""
    for parent in (response, *as_objects(response.get("choices"))):
        if error := parent.get("error"):
            return as_text(as_object(error).get("message")) or str(error)
    return None


def _has_valid_usage(response: JsonObject) -> bool:
    if not isinstance(usage := response.get("usage"), dict):
        return usage is None
    cost = usage.get("cost")
    amounts = usage.get("prompt_tokens"), usage.get("completion_tokens"), None if isinstance(cost, dict) else cost
    return all(amount is None or (type(amount) in (int, float) and amount >= 0) for amount in amounts)
