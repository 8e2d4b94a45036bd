"""The project's Dockerfile, on a real engine. Its base image is a stand-in in which pip finds local wheels."""

import json
import shutil
from pathlib import Path

import httpx2

from tests.support.docker import HOST, IMAGE
from tests.support.gateway import ADMIN_KEY, NO_CERTIFICATES, PROVIDER_KEY, config_for, eventually
from tests.support.jail import installed
from tests.support.provider import Provider
from tests.support.samples import CHAT

ROOT = Path(__file__).parents[2]
URL = "http://127.0.0.1:8780"


def is_up(http):
    try:
        return http.get("/api/health").is_success
    except httpx2.TransportError:
        return False


def test_the_image_serves_as_the_manual_says_and_keeps_its_data_in_the_volume(docker, tmp_path):
    shutil.copytree(installed("wheels/installed").parent, tmp_path / "base/wheels")
    stand_in = f"FROM {IMAGE}\nCOPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels\n"
    (tmp_path / "base/Dockerfile").write_text(stand_in)
    base = (ROOT / "Dockerfile").read_text().split()[1]
    docker.docker("build", "--tag", base, tmp_path / "base")
    docker.docker("build", "--tag", "counterfoil", ROOT)
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with (
        Provider(host=HOST) as provider,
        httpx2.Client(base_url=URL, headers=headers, trust_env=False, verify=NO_CERTIFICATES) as http,
    ):
        provider.replies(CHAT.reply)
        (config := tmp_path / "counterfoil.toml").write_text(config_for(provider.url))
        run = ["run", "--detach", "--name", "counterfoil", "--publish", "127.0.0.1:8780:8780", "--stop-timeout", "60"]
        run += ["--volume", "counterfoil:/var/lib/counterfoil", "--volume", f"{config}:/etc/counterfoil/{config.name}"]
        run += ["--env", f"MOCK_KEY={PROVIDER_KEY}", "--env", f"COUNTERFOIL_ADMIN_KEY={ADMIN_KEY}"]
        try:
            docker.docker(*run, "--health-interval", "1s", "counterfoil")
            eventually(lambda: is_up(http), timeout=90)
            assert http.post(CHAT.path, json=CHAT.request).status_code == 200
            assert docker.docker("exec", "counterfoil", "id", "-u") == "10001"
            eventually(lambda: state(docker)["Health"]["Status"] == "healthy", timeout=60)
            docker.docker("stop", "counterfoil")
            assert state(docker)["ExitCode"] == 0
        finally:
            docker.docker("rm", "--force", "counterfoil")

    verified = docker.docker("run", "--rm", "--volume", "counterfoil:/var/lib/counterfoil", "counterfoil", "verify")
    assert verified.startswith("Intact")


def state(docker):
    return json.loads(docker.docker("inspect", "--format", "{{json .State}}", "counterfoil"))
