"""The parts of agent runs that a server has."""

from typing import get_args

from counterfoil.gateway.routing import Router
from counterfoil.runs.dispatcher import Dispatcher
from counterfoil.runs.feeds import Feeds
from counterfoil.runs.models import Models
from counterfoil.runs.workshop import Workshop
from counterfoil.store.jobs.rows import Status, count_by_status


class Runs:
    def __init__(self, shop: Workshop, router: Router) -> None:
        self.shop = shop
        self.models = Models(router)
        self.dispatcher = Dispatcher(shop, is_worker=shop.settings.serve_runs_jobs)
        self.feeds = Feeds(shop.desk.database, router.config.timeouts.keepalive_seconds)

    def leave(self) -> None:
        """Before the gateway stops, or running agents would fail for want of it."""
        self.dispatcher.leave()
        self.feeds.close()

    def count_by_status(self) -> dict[str, int]:
        with self.shop.desk.database.read() as connection:
            return dict.fromkeys(get_args(Status), 0) | count_by_status(connection)
