"""What each well-known provider's documentation says of its address, protocols and key."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MappingProxyType
from urllib.parse import urlsplit

from counterfoil.config.types import PROTOCOL_NAMES, AuthStyle, ProtocolName

_TEXT: tuple[ProtocolName, ...] = ("chat", "responses", "messages")
_ALL_BUT_IMAGES: tuple[ProtocolName, ...] = (*_TEXT, "embeddings")
_OPENAIS: tuple[ProtocolName, ...] = ("chat", "responses", "embeddings", "images")


@dataclass(frozen=True)
class Preset:
    origin: str  # `*` stands for a name that only the operator knows
    path: str
    protocols: tuple[ProtocolName, ...]
    key_variable: str = ""
    auth: AuthStyle = "bearer"
    key_header: str | None = None  # for a key from a variable. One from a command is a bearer token there
    messages_path: str | None = None  # where that is not `path`
    searches_itself: bool = False
    reports_cost: bool = False

    @property
    def needs_a_key(self) -> bool:
        return self.origin.startswith("https:")

    def urls_at(self, url: str) -> tuple[str, str | None]:
        """The base URL, and that of Messages if it is another. A path of the operator's own takes every protocol."""
        base_url = url if urlsplit(url).path else url + self.path
        if self.messages_path is None or not base_url.endswith(self.path):
            return base_url, None
        return base_url, base_url.removesuffix(self.path or "/v1") + self.messages_path


CUSTOM = Preset("", "", PROTOCOL_NAMES, auth="auto")

PRESETS: Mapping[str, Preset] = MappingProxyType(
    {
        "openai": Preset("https://api.openai.com", "/v1", _OPENAIS, "OPENAI_API_KEY", searches_itself=True),
        "anthropic": Preset(
            "https://api.anthropic.com", "/v1", ("messages", "chat"), "ANTHROPIC_API_KEY", "auto", searches_itself=True
        ),
        "openrouter": Preset(
            "https://openrouter.ai",
            "/api/v1",
            _ALL_BUT_IMAGES,
            "OPENROUTER_API_KEY",
            searches_itself=True,
            reports_cost=True,
        ),
        "azure": Preset(
            "https://*.openai.azure.com",
            "/openai/v1",
            _OPENAIS,
            "AZURE_OPENAI_API_KEY",
            key_header="api-key",
            searches_itself=True,
        ),
        "azure-anthropic": Preset(
            "https://*.services.ai.azure.com",
            "/anthropic/v1",
            ("messages",),
            "ANTHROPIC_FOUNDRY_API_KEY",
            key_header="x-api-key",
            searches_itself=True,
        ),
        "bedrock": Preset(
            "https://bedrock-runtime.{region}.amazonaws.com",
            "/openai/v1",
            _TEXT,
            "AWS_BEARER_TOKEN_BEDROCK",
            "by-protocol",
            messages_path="/anthropic/v1",
        ),
        "bedrock-mantle": Preset(
            "https://bedrock-mantle.{region}.api.aws",
            "/v1",
            _TEXT,
            "AWS_BEARER_TOKEN_BEDROCK",
            "by-protocol",
            messages_path="/anthropic/v1",
        ),
        "gemini": Preset(
            "https://generativelanguage.googleapis.com",
            "/v1beta/openai",
            ("chat", "embeddings", "images"),
            "GEMINI_API_KEY",
        ),
        "cerebras": Preset("https://api.cerebras.ai", "/v1", ("chat",), "CEREBRAS_API_KEY"),
        "deepseek": Preset(
            "https://api.deepseek.com",
            "",
            _TEXT,
            "DEEPSEEK_API_KEY",
            "by-protocol",
            messages_path="/anthropic/v1",
            searches_itself=True,
        ),
        "fireworks": Preset("https://api.fireworks.ai", "/inference/v1", _ALL_BUT_IMAGES, "FIREWORKS_API_KEY"),
        "groq": Preset("https://api.groq.com", "/openai/v1", ("chat", "responses"), "GROQ_API_KEY"),
        "mistral": Preset("https://api.mistral.ai", "/v1", ("chat", "embeddings"), "MISTRAL_API_KEY"),
        "moonshot": Preset("https://api.moonshot.ai", "/v1", _TEXT, "MOONSHOT_API_KEY", messages_path="/anthropic/v1"),
        "together": Preset("https://api.together.ai", "/v1", ("chat", "embeddings", "images"), "TOGETHER_API_KEY"),
        "xai": Preset(
            "https://api.x.ai",
            "/v1",
            ("chat", "responses", "images"),
            "XAI_API_KEY",
            searches_itself=True,
            reports_cost=True,
        ),
        "ollama": Preset("http://127.0.0.1:11434", "/v1", _ALL_BUT_IMAGES),
        "vllm": Preset("http://127.0.0.1:8000", "/v1", _ALL_BUT_IMAGES, "VLLM_API_KEY"),
        "llama.cpp": Preset("http://127.0.0.1:8080", "/v1", _ALL_BUT_IMAGES, "LLAMA_API_KEY"),
        "lmstudio": Preset("http://127.0.0.1:1234", "/v1", _ALL_BUT_IMAGES, "LM_API_TOKEN"),
    }
)


def host_searches(url: str) -> bool:
    """Whether a provider at this address is known to run web searches itself."""
    origin = f"https://{urlsplit(url).hostname}"
    return any(preset.searches_itself and fnmatchcase(origin, preset.origin) for preset in PRESETS.values())
