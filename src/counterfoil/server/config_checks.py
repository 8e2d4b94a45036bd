"""What only a server can tell of a config, at its start and at each reload."""

import logging

from counterfoil.config import Config
from counterfoil.core.errors import ConfigError
from counterfoil.pricing.catalog import find_listing
from counterfoil.server.listener import refuse_loops
from counterfoil.server.options import Options, Ports
from counterfoil.upstream.aiohttp_client import check_proxies

logger = logging.getLogger(__name__)


def check_config(options: Options, ports: Ports, config: Config) -> None:
    for listener in ports.listeners:
        refuse_loops(config, listener)
    check_proxies(config, options.env)
    for server in config.mcp_servers:
        if server.command and options.workers > 1:
            raise ConfigError(
                f"The MCP server `{server.name}` has a `command`, so its sessions live in one process, and --workers"
                " would scatter their requests. Give it a `url`, or leave it to a server with one worker."
            )
    for route in config.routes:
        # Not a mistake: the name may be newer than the price list, and still give the model's limits.
        if any(
            target.price_as and not find_listing(target.provider, target.price_as, or_at_its_maker=True)
            for target in route.targets
        ):
            logger.warning("The price list lacks the model that `%s` names in price_as.", route.pattern)
