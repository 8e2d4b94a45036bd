import shutil
import tomllib
from pathlib import Path

import pytest

from tests.docs.pages import ROOT
from tests.support.gateway import COMMAND
from tests.support.jail import installed


@pytest.fixture(scope="module")
def user_env(tmp_path_factory):
    """The variables of a user who has installed the SDK beside Harbor, and has an agent of their own."""
    packages = tmp_path_factory.mktemp("packages")
    (packages / "counterfoil_sdk").symlink_to(ROOT / "sdk/src/counterfoil_sdk")
    shutil.copy(Path(__file__).with_name("my_agent.py"), packages)
    declared = tomllib.loads((ROOT / "sdk/pyproject.toml").read_text())["project"]["entry-points"]["harbor.plugins"]
    (metadata := packages / "counterfoil_sdk-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: counterfoil-sdk\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[harbor.plugins]\ncounterfoil = {declared['counterfoil']}\n")
    return {
        "HOME": str(tmp_path_factory.mktemp("home")),
        "PATH": f"{Path(COMMAND).parent}:{installed('harbor/bin/harbor').parent}",
        "PYTHONPATH": str(packages),
        "COLUMNS": "200",
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
