"""Imports what trials import, so that its bytecode is written once. A trial sees Harbor's folder read-only."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

_HARBOR = """
harbor.cli.main harbor.trial.single_step harbor.trial.multi_step harbor.trial.sync_trajectory harbor.verifier.verifier
harbor.agents.oracle harbor.agents.nop harbor.agents.installed.codex harbor.agents.installed.claude_code
harbor.agents.installed.mini_swe_agent harbor.environments.docker.docker dirhash openai.resources
rich._emoji_codes anyio._backends._asyncio fastapi opentelemetry.trace email_validator
"""
_TERMINUS = """
litellm harbor.agents.terminus_2.terminus_2 litellm.proxy._types litellm.router_api litellm._service_logger
litellm.proxy.openai_files_endpoints.common_utils litellm.proxy.db.exception_handler
litellm.proxy.spend_tracking.savings litellm.litellm_core_utils.logging_callback_manager
"""


def _import_all(names: str) -> None:
    for name in names.split():
        import_module(name)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(_import_all, [_HARBOR, _TERMINUS]))
