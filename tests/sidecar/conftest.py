from contextlib import ExitStack

import pytest

from tests.support.sidecar import Sidecar


@pytest.fixture(scope="module")
def shared_sidecar(provider_server, tmp_path_factory):
    env = {"INFERENCE_SEED": "7", "RESTRICTED_MODELS": "bad/model, worse/model", "EVALUATION_RUN_ID": "run-9"}
    with Sidecar(tmp_path_factory.mktemp("sidecar"), provider_server, **env) as running:
        yield running


@pytest.fixture
def sidecar(shared_sidecar, provider):
    return shared_sidecar


@pytest.fixture
def start_sidecar(provider, tmp_path):
    with ExitStack() as stack:
        yield lambda name="one", **env: stack.enter_context(Sidecar(tmp_path / name, provider, **env))
