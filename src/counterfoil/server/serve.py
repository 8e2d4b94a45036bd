"""`counterfoil serve`: one node, or several that share a port."""

import gc

from counterfoil.core.errors import ConfigError
from counterfoil.server.config_checks import check_config
from counterfoil.server.logs import start_logging
from counterfoil.server.node import NodeOptions, run_node
from counterfoil.server.options import Options, open_ports
from counterfoil.server.workers import Supervisor
from counterfoil.store.database import is_shared


def serve(options: Options) -> None:
    start_logging(options.log_format, options.log_level)
    if options.workers > 1 and not is_shared(options.database_url):
        raise ConfigError("--workers: several can share only a PostgreSQL database. Pass its --database-url.")
    with open_ports(options) as ports:
        check_config(options, ports, options.config)
        if options.workers == 1:
            run_node(options, ports, NodeOptions())
        else:
            gc.freeze()  # or each worker would copy all memory at its first collection
            Supervisor(options, ports).run()
