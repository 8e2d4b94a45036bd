"""Stops Terminus 2 from retrying a refused call, which it does nine times with no setting to prevent it."""

import os

from harbor.agents.terminus_2.terminus_2 import Terminus2
from harbor.llms.lite_llm import LiteLLM
from tenacity import retry_if_exception


def skip_futile_retries() -> None:
    for method in LiteLLM.call, Terminus2._query_llm:
        method.retry.retry &= retry_if_exception(_retryable)


def _retryable(error: BaseException) -> bool:
    headers = getattr(error, "litellm_response_headers", None) or {}
    return headers.get("x-should-retry") != "false" and "OPENAI_API_KEY" in os.environ
