from counterfoil.profiles.providers import PROFILES
from tests.support.gateway import Gateway
from tests.support.samples import CHAT, CONVERSATIONS

HEADER_SECRET, QUERY_SECRET = "made-up-header-secret-31c7", "made/up+query=secret-90ab"
ENV = {
    "PROXY_LOGIN": f"Token {HEADER_SECRET}",
    "PROXY_CODE": QUERY_SECRET,
    **{each.key_variable: f"made-up-{each.key_variable}" for each in PROFILES.values() if each.key_variable},
}
_ALWAYS = "[logging]\nlog_input_output = true\n[resilience]\nmax_retries = 0\nbreaker_failures = 2\n"


def table(name, url, *lines):
    return "\n".join((f'[providers."{name}"]', f'base_url = "{url}"', *lines, ""))


class Reloadable(Gateway):
    @property
    def file(self):
        return self.folder / "counterfoil.toml"

    @property
    def status(self):
        return self.http.get("/api/config/status").json()

    @property
    def providers(self):
        return {each["name"]: each for each in self.http.get("/api/config/providers").json()}

    def use(self, *tables):
        # The environment has keys, so a file with no provider would send calls to their real hosts.
        assert "base_url" in tables[0]
        self.file.write_text("\n".join((*tables, _ALWAYS)))
        reply = self.http.post("/api/config/reload")
        assert reply.is_success, reply.text
        return reply

    @staticmethod
    def answer(exchange):
        next((each for each in CONVERSATIONS if str(each) in exchange.path), CHAT).script(exchange)
