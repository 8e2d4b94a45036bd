"""What a server and a worker both set up around the database."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from counterfoil.access.audit import Scribe
from counterfoil.access.install_secret import SAFE_LENGTH, InstallSecret
from counterfoil.access.keyring import Keyring
from counterfoil.config import Config
from counterfoil.records.gate import LiveGate
from counterfoil.runs.harbor.trial import Harbor
from counterfoil.runs.workshop import Workshop
from counterfoil.services.desk import Desk
from counterfoil.services.notary import Notary
from counterfoil.services.scope import OPERATOR
from counterfoil.services.signing_key import secret_of, signer_of
from counterfoil.services.tracing import server_secrets, start_tracing
from counterfoil.store.database import Database
from counterfoil.store.jobs.shelf import Shelf
from counterfoil.tracing.tracer import Tracing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Install:
    desk: Desk
    keyring: Keyring
    gate: LiveGate
    notary: Notary
    secret: InstallSecret
    tracing: Tracing

    @classmethod
    def open(
        cls,
        database: Database,
        data_dir: Path,
        config: Config,
        env: Mapping[str, str],
        await_records: Callable[[], None],
    ) -> "Install":
        secret = secret_of(database, data_dir, env)
        if len(secret.text) < SAFE_LENGTH:
            logger.warning(
                "%s has under %d characters. Whoever guesses it can sign the ledger.", secret.source, SAFE_LENGTH
            )
        keyring = Keyring(database)
        gate = LiveGate(keyring.logging, server_secrets(secret, config, env))
        keyring.watch(lambda: gate.follow(keyring.logging))
        desk = Desk(database, OPERATOR, Scribe(gate.current), keyring.refresh, await_records, data_dir)
        notary = Notary(database, signer_of(desk, secret))
        return cls(desk, keyring, gate, notary, secret, start_tracing(keyring, secret, config, env))

    def workshop(self, config: Config, env: Mapping[str, str], gateway_url: Callable[[], str]) -> Workshop:
        settings, desk = config.runs.jobs, self.desk
        if settings.artifacts:
            Shelf(settings.artifacts, desk.data_dir)  # so that a store's missing library shows now
        places = (desk.data_dir, config.file, desk.database.location, settings.artifacts)
        hidden = [Path(place) for place in places if place and "://" not in str(place)]
        harbor = Harbor(config.runs.sandbox, env, hidden)
        return Workshop(
            settings, desk, self.keyring, self.gate, self.secret, self.notary, harbor, self.tracing.trial, gateway_url
        )
