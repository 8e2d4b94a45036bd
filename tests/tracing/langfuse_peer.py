"""Reports one call with the real Langfuse SDK. It sets a global provider, so it runs in a process of its own."""

import json
import sys
from datetime import datetime

from langfuse import Langfuse, propagate_attributes

call = json.load(sys.stdin)
client = Langfuse(**call["account"])
context = {"trace_id": Langfuse.create_trace_id(seed=call["trace"]["metadata"]["correlation_id"])}
with (
    client.start_as_current_observation(
        as_type="generation",
        trace_context=context,
        completion_start_time=datetime.fromisoformat(call["first_token"]),
        **call["generation"],
    ) as generation,
    propagate_attributes(**call["trace"]),
):
    for tool in call["tools"]:
        generation.start_observation(as_type="tool", **tool).end()
client.shutdown()
