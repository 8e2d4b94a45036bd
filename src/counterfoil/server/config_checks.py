"""What only a server can tell of a config, at its start and at each reload."""

import logging
import socket
from collections.abc import Mapping

from counterfoil.config import Config
from counterfoil.gateway.http_upstream import check_proxies
from counterfoil.pricing.catalog import find_listing
from counterfoil.server.listener import refuse_loops

logger = logging.getLogger(__name__)


def check_config(listener: socket.socket, env: Mapping[str, str], config: Config) -> None:
    refuse_loops(config, listener)
    check_proxies(config, env)
    for route in config.routes:
        # Not a mistake: the name may be newer than the price list, and still give the model's limits.
        if any(
            target.price_as and not find_listing(target.provider, target.price_as, or_at_its_maker=True)
            for target in route.targets
        ):
            logger.warning("The price list lacks the model that `%s` names in price_as.", route.pattern)
