"""TLS, the public URL, the grace period, and being alone on SQLite."""

import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from counterfoil.core.errors import ConfigError
from counterfoil.server.listener import tls_context
from tests.support.codex import calls, says, tool_results, turn
from tests.support.gateway import ADMIN_KEY, Gateway, eventually
from tests.support.harbor import SOLVE, harbor_env, lent, write_task
from tests.support.people import bearer
from tests.support.runs import JOBS, ended, packed, submit, upload
from tests.support.samples import CHAT

PUBLIC_URL = "https://llm.example"


@pytest.fixture
def pem(tmp_path):
    """Writes cert.pem and key.pem, and gives what a client needs to trust them."""
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.private_key_pem.write_to_path(tmp_path / "other.pem")
    authority.configure_trust(trust)
    return trust


def test_workers_serve_https_under_a_public_url_and_a_sandbox_reaches_them(start, provider, postgres, pem, tmp_path):
    tls = {"COUNTERFOIL_TLS_CERT": "cert.pem", "COUNTERFOIL_TLS_KEY": "key.pem", "COUNTERFOIL_GRACE_SECONDS": "600"}
    env = harbor_env() | tls | {"COUNTERFOIL_PUBLIC_URL": f"{PUBLIC_URL}/", "COUNTERFOIL_WORKERS": "2"}
    gateway = start(extra=lent("codex"), env=env, database_url=postgres.new_database(migrated=True))
    link = eventually(lambda: re.search(rf"{PUBLIC_URL}(/login\?token=\S+)\n", gateway.output))[1]
    gateway.http = httpx2.Client(
        base_url=gateway.url, headers=bearer(ADMIN_KEY), verify=pem, trust_env=False, timeout=60
    )
    assert gateway.url.startswith("https://") and f"curl {PUBLIC_URL}/v1/" in gateway.output

    assert "; Secure" in gateway.http.get(link).headers["set-cookie"]
    assert f"OPENAI_BASE_URL={PUBLIC_URL}/v1" in gateway.http.get("/", follow_redirects=True).text
    provider.streams(CHAT.events)
    assert CHAT.call(gateway, stream=True).content.endswith(b"data: [DONE]\n\n")

    provider.script = lambda exchange: exchange.stream(
        turn(says("Done") if tool_results(exchange) else calls("exec_command", cmd=SOLVE))
    )
    agent = {"name": "a", "harbor_agent": "codex", "model": "scripted"}
    job = submit(gateway, upload(gateway, packed(write_task(tmp_path / "task"))), agent)
    assert job["status_url"] == f"{PUBLIC_URL}{JOBS}/{job['job_id']}"
    done = ended(gateway, {name: job[name].removeprefix(PUBLIC_URL) for name in ("status_url", "events_url")})
    assert (done["status"], done["result"]["trials"][0]["reward"], done["usage"]["requests"]) == ("succeeded", 1, 2)
    assert gateway.stop() == 0  # while the client still has its connection


def test_a_certificate_that_cannot_be_used_is_explained(pem, tmp_path):
    key = serialization.load_pem_private_key((tmp_path / "key.pem").read_bytes(), None)
    password = serialization.BestAvailableEncryption(b"made-up")
    locked = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, password)
    (tmp_path / "locked.pem").write_bytes(locked)
    (tmp_path / "cut.pem").write_bytes((tmp_path / "cert.pem").read_bytes()[:200])
    for names, problem in {
        ("cert", None): "give both",
        ("absent", "key"): "--tls-cert: .*absent.pem cannot be read",
        ("key", "cert"): "--tls-cert: .*key.pem holds no certificate",
        ("cert", "cert"): "--tls-key: .*holds no private key",
        ("cert", "other"): "is not the key of the first certificate",
        ("cert", "locked"): "needs a password",
        ("cut", "key"): "cannot be used for TLS",
    }.items():
        with pytest.raises(ConfigError, match=problem):
            tls_context(*(name and tmp_path / f"{name}.pem" for name in names))


def never_ends(exchange):
    exchange.start_stream()
    exchange.write(CHAT.events[0])
    exchange.wait_for_hang_up()


def test_a_second_server_on_sqlite_is_refused_unless_the_first_is_stopping(start, provider, tmp_path):
    first = start(env={"COUNTERFOIL_GRACE_SECONDS": "600"})
    same_file = {"COUNTERFOIL_DATABASE_URL": f"sqlite:///{first.data_dir}/counterfoil.db"}
    others = same_file | {"COUNTERFOIL_DATA_DIR": "elsewhere"}, {"COUNTERFOIL_DATABASE_URL": "sqlite:///other.db"}
    with ThreadPoolExecutor() as pool:
        on_the_file, in_the_folder = pool.map(lambda env: first.run("serve", "--port", "0", env=env), others)
        assert (on_the_file.returncode, in_the_folder.returncode) == (1, 1)
        assert "counterfoil.db: another server uses it" in on_the_file.stderr
        assert "data: another server uses it" in in_the_folder.stderr
        assert "no path" in first.run("serve", "--public-url", f"{PUBLIC_URL}/gateway").stderr

        provider.script = never_ends
        successor = Gateway(tmp_path / "successor", env={"COUNTERFOIL_DATA_DIR": str(first.data_dir)})
        (successor.folder / "output.log").touch()
        with CHAT.open_stream(first):
            first.process.terminate()
            starting = pool.submit(successor.start)
            try:
                eventually(lambda: "Waiting for it to stop" in successor.output)
                assert first.stop(signal.SIGTERM) == 0  # the second signal
                assert starting.result().rows(1, outcome="interrupted")
            finally:
                successor.process.kill()
