"""How to tell that a server runs its models on the operator's own hardware, and so bills nothing."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from counterfoil.profiles.providers import PROFILES

OLLAMA_TAGS_PATH = "/api/tags"  # lists its models, with a `remote_host` on those that run elsewhere

# What servers put in `owned_by` in their list of models. The last is LM Studio's.
_LOCAL_OWNERS = frozenset({"vllm", "sglang", "llamacpp", "llama-swap", "koboldcpp", "lmdeploy", "organization_owner"})
_OLLAMA_OWNER = "library"  # of its official models. The others have their publisher
_CLOUD_NAME = re.compile(r":(.*-)?cloud$")  # Ollama passes these models on to its hosted service
_TAGGED_NAME = re.compile(r":e?[\d.x]+[bm]\b|:latest$", re.I)  # as in Ollama's `qwen3:8b`, unlike OpenRouter's `:free`
_CLOUD_HOST = re.compile(r"(^|\.)ollama\.com$")
_USUAL_PORTS = frozenset(urlsplit(profile.origin).port for profile in PROFILES.values() if profile.is_local)
# vLLM and SGLang run on uvicorn, and LM Studio on Express. So do many proxies.
_USUAL_HEADERS = frozenset({(b"server", b"llama.cpp"), (b"server", b"uvicorn"), (b"x-powered-by", b"Express")})
# What hosted services and their content delivery networks add to a response, and a proxy passes on.
_HOSTED_HEADER = re.compile(
    rb"cf-|x-amz|x-azure-|x-vercel-|x-ratelimit-|x-envoy-|fly-|via$|alt-svc$|strict-transport-", re.I
)
# What the guides to these servers give to a client that insists on a key.
_PLACEHOLDER = re.compile(
    r"(sk-)?(ollama|lm-?studio|vllm|local|empty|none|dummy|unused|x+|not[-_]needed|no[-_]key([-_]required)?)", re.I
)
_PRIVATE_NAME = re.compile(r"^[^.]+$|\.(localhost|local|internal|lan|home\.arpa|svc)$")


@dataclass(frozen=True)
class LocalModels:
    """The models that a server runs itself. The default is all of them."""

    only: frozenset[str] | None = None  # None for any name, since some servers ignore it
    remote: frozenset[str] = frozenset()
    needs_tag: bool = False  # only a name with an Ollama tag counts

    def __contains__(self, model: str) -> bool:
        if self.needs_tag and not _TAGGED_NAME.search(model):
            return False
        name = _plain_name(model)
        return (self.only is None or name in self.only) and name not in self.remote and not _CLOUD_NAME.search(name)


NO_MODELS = LocalModels(frozenset())
TAGGED_MODELS = LocalModels(needs_tag=True)  # at a server that lists no models, only a name can show that one is local


def is_private(url: str) -> bool:
    """Tell whether a URL is on this machine or a private network. Paid services run the same servers in public."""
    host = urlsplit(url).hostname or ""
    try:
        return not ip_address(host).is_global
    except ValueError:
        return _PRIVATE_NAME.search(host) is not None


def has_usual_port(url: str) -> bool:
    return urlsplit(url).port in _USUAL_PORTS


def has_local_headers(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Tell whether a response's headers are those of a server that may be local."""
    return not _USUAL_HEADERS.isdisjoint(headers)


def is_relayed(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Tell whether a response comes from a hosted service. Many of those run vLLM or SGLang too."""
    return any(_HOSTED_HEADER.match(name) for name, _ in headers)


def is_placeholder(key: str) -> bool:
    return _PLACEHOLDER.fullmatch(key) is not None


def is_cloud_service(url: str) -> bool:
    """Tell whether a URL is the hosted service of a server that is usually local."""
    return _CLOUD_HOST.search(urlsplit(url).hostname or "") is not None


def by_owners(owners: Mapping[str, str]) -> LocalModels:
    """Return the local models, given each listed model's owner. A proxy may list both local and hosted ones."""
    local = [name for name, owner in owners.items() if owner in _LOCAL_OWNERS or owner == _OLLAMA_OWNER]
    return LocalModels() if local and len(local) == len(owners) else LocalModels(frozenset(map(_plain_name, local)))


def may_be_ollama(owners: Mapping[str, str]) -> bool:
    return _LOCAL_OWNERS.isdisjoint(owners.values())


def by_ollama_tags(tags: Mapping[str, Mapping[str, object]], owners: Mapping[str, str]) -> LocalModels:
    """Return the local models, given Ollama's entry for each name. A copy of a cloud model can have any name."""
    # Its hosted service, and proxies that imitate its API, list models that have no file.
    remote = {
        _plain_name(name)
        for name, tag in tags.items()
        if tag.get("remote_host") or tag.get("size") == 0 or _has_no_format(tag.get("details"))
    }
    if len(remote) < len(tags) and tags.keys() >= owners.keys():
        return LocalModels(remote=frozenset(remote))
    return LocalModels(frozenset(map(_plain_name, tags)), frozenset(remote))


def _has_no_format(details: object) -> bool:
    return isinstance(details, dict) and details.get("format") == ""


def _plain_name(model: str) -> str:
    return model.lower().rpartition("library/")[2].removesuffix(":latest")
