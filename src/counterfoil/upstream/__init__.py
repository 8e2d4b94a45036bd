"""Reaching a provider over the network. `base` is the interface, `aiohttp_client` sends, and `auth` signs."""
