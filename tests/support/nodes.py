"""Several servers on one PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.support.gateway import Gateway

SECRET = "made-up-secret-of-every-node-7c1e5b90d24f"


@contextmanager
def cluster(folder, database_url, config, count=2, env=None):
    """They start at the same moment, each with a data folder of its own."""
    env = {"COUNTERFOIL_DATABASE_URL": database_url, "COUNTERFOIL_SECRET": SECRET, **(env or {})}
    nodes = [Gateway(folder / f"node-{number}", config, env=env) for number in range(count)]
    with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        yield list(pool.map(stack.enter_context, nodes))
