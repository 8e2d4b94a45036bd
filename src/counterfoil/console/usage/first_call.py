"""Shows how to point each client at this gateway. docs/how-to/clients.md gives the same settings."""

import json
import shlex
from typing import NamedTuple

from fastapi import Request


class ClientSetup(NamedTuple):
    """The settings that point one client at this gateway."""

    name: str
    settings: str
    next_step: str


def clients(request: Request) -> list[ClientSetup]:
    """Return each client's setup. Without a public URL, use the browser's, which is known to work."""
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    url = request.app.state.backend.public_url or f"{scheme}://{request.url.netloc}"

    def exports(url_variable: str, base_url: str, key_variable: str) -> str:
        return f"export {url_variable}={shlex.quote(base_url)}\nexport {key_variable}=$COUNTERFOIL_KEY"

    codex = (
        'model_provider = "counterfoil"\n\n[model_providers.counterfoil]\nname = "Counterfoil"\n'
        f'base_url = {json.dumps(f"{url}/v1")}\nwire_api = "responses"\nenv_key = "COUNTERFOIL_KEY"'
    )
    return [
        ClientSetup(
            "OpenAI SDK",
            exports("OPENAI_BASE_URL", f"{url}/v1", "OPENAI_API_KEY"),
            "Then run your program. openai.OpenAI() reads both.",
        ),
        ClientSetup(
            "Anthropic SDK",
            exports("ANTHROPIC_BASE_URL", url, "ANTHROPIC_API_KEY"),
            "Then run your program. anthropic.Anthropic() reads both.",
        ),
        ClientSetup("Claude Code", exports("ANTHROPIC_BASE_URL", url, "ANTHROPIC_AUTH_TOKEN"), "Then start claude."),
        ClientSetup("Codex", codex, "Add this to ~/.codex/config.toml, with the first line above every table."),
    ]
