"""The client's address. Anyone can send `x-forwarded-for`, so only a trusted proxy's word counts."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Networks = Sequence[IPv4Network | IPv6Network]

_MAX_HOPS = 16


def client_address(peer: str | None, forwarded_for: str | None, trusted: Networks) -> str | None:
    """Each proxy adds the address that it saw, so the list is read from its end, up to the first stranger."""
    if not (trusted and forwarded_for and (address := parse_address(peer))):
        return peer
    for hop in reversed(forwarded_for.split(",")[-_MAX_HOPS:]):
        if not any(address in network for network in trusted) or (earlier := parse_address(hop)) is None:
            break
        address = earlier
    return str(address)


def parse_address(text: str | None) -> IPv4Address | IPv6Address | None:
    """Some proxies add the port."""
    host = (text or "").strip().partition("%")[0]
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
