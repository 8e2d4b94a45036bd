import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.config import LoggingSettings
from counterfoil.records.privacy import PrivacyFilter

# Put together here, so that no scanner takes this file for a leak.
TAIL = "Ab1Cd2Ef3Gh4Ij5Kl6Mn7Op8Qr9St0UvWxYz"
SHAPED = [
    *(prefix + TAIL for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-")),
    *(prefix + TAIL for prefix in ("xoxb-", "AIza", "hf_", "xai-", "gsk_", "npm_", "ya29.")),
    "AKIA" + "ABCDEFGH23456789",
    f"eyJ{TAIL}.eyJ{TAIL}.{TAIL}",
]


def masked(value, **settings):
    return json.loads(PrivacyFilter.create(LoggingSettings(**settings)).body(json.dumps(value).encode()).assemble())


@pytest.mark.parametrize("secret", SHAPED)
def test_a_key_is_found_by_its_shape(secret):
    shown = f"{secret[:3]}***{secret[-4:]}"
    assert masked({"text": f"use\n{secret}, then"}) == {"text": f"use\n{shown}, then"}
    assert masked([json.dumps({"command": f"echo\n{secret}"})]) == [json.dumps({"command": f"echo\n{shown}"})]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"api_key": "12345678"}, {"api_key": "***"}),
        ({"apiKey": "123456789"}, {"apiKey": "123***6789"}),
        ({"X-API-KEY": ["abcdefghij"]}, {"X-API-KEY": ["abc***ghij"]}),
        ({"authorization_token": "abcdefghij"}, {"authorization_token": "abc***ghij"}),
        ({"db_password": "correct horse battery"}, {"db_password": "***"}),
        ({"password": 123456, "n": 1}, {"password": "***", "n": 1}),
        ({"credentials": {"a": {"b": "x"}}, "c": "y"}, {"credentials": {"a": {"b": "***"}}, "c": "y"}),
        ({"arguments": '{"token": "abcdefghij"}'}, {"arguments": '{"token": "abc***ghij"}'}),
        ({"arguments": '{"password": "cut sh'}, {"arguments": '{"password": "***'}),
        (
            [{"name": "API_KEY", "value": "v" * 900}, {"value": "x"}],
            [{"name": "API_KEY", "value": "vvv***vvvv"}, {"value": "x"}],
        ),
        ({"secret": {"description": "db", "value": "x"}}, {"secret": {"description": "***", "value": "***"}}),
        ({"secret": "s" * 900}, {"secret": "sss***ssss"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_credential_is_found_by_its_name(given, expected):
    assert masked(given) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("export DB_PASSWORD=hunter\nls", "export DB_PASSWORD=***\nls"),
        ("STRIPE_KEY=abcdefghijklmn", "STRIPE_KEY=abc***klmn"),
        ("password: hunter2", "password: ***"),
        ("password: supersecret\nuser: ada", "password: ***\nuser: ada"),
        ("User Id=sa;Pwd=Winter;", "User Id=sa;Pwd=***;"),
        ("DB_PASSWORD=a&b;c ls", "DB_PASSWORD=*** ls"),
        (f"aws_secret_access_key      = {TAIL}", "aws_secret_access_key      = Ab1***WxYz"),
        (f"SECRET_KEY_BASE={TAIL} API key: {TAIL}", "SECRET_KEY_BASE=Ab1***WxYz API key: Ab1***WxYz"),
        ('password: str = "hunter"', 'password: str = "***"'),
        ("**Password:** hunter2, or Password: `a b`", "**Password:** ***, or Password: `***`"),
        ("Cookie: theme=dark; session=abc\nHost: a", "Cookie: ***\nHost: a"),
        (f"Authorization: Api-Key {TAIL}", "Authorization: Api-Key Ab1***WxYz"),
        ("- name: DB_PASSWORD\n  value: hunter", "- name: DB_PASSWORD\n  value: ***"),
        ("run --password hunter -v; curl -u ada:hunter x", "run --password *** -v; curl -u ada:*** x"),
        ("<password>hunter</password>\nENV API_KEY abc", "<password>***</password>\nENV API_KEY ***"),
        (f"\x1b[32msk-{TAIL}\n-sk-{TAIL}", "\x1b[32msk-***WxYz\n-sk-***WxYz"),
        (
            f"1\t-----BEGIN PRIVATE KEY-----\n     2\t{TAIL}\n3\t-----END",
            "1\t-----BEGIN PRIVATE KEY-----\n     ***-----END",
        ),
        ("client(api_key='abcdefghij')", "client(api_key='abc***ghij')"),
        ("curl -H 'Authorization: Bearer abcdefghij'", "curl -H 'Authorization: Bearer abc***ghij'"),
        ("Authorization: Basic dXNlcjpwYXNzd29yZA==", "Authorization: Basic ***"),
        ("postgresql://ada:p@ss@db/app", "postgresql://ada:***@db/app"),
        (f"/x?key={TAIL}&X-Amz-Signature={TAIL}&n=1", "/x?key=Ab1***WxYz&X-Amz-Signature=Ab1***WxYz&n=1"),
        (f"-----BEGIN RSA PRIVATE KEY-----\n{TAIL}\n{TAIL}\n-----END", "-----BEGIN RSA PRIVATE KEY-----\n***-----END"),
    ],
)
def test_a_credential_is_found_in_text(given, expected):
    assert masked(given) == expected


@pytest.mark.parametrize(
    "innocent",
    [
        {"max_tokens": 100, "max_completion_tokens": "100", "total_tokens": 5, "eos_token": "</s>", "token": 7},
        {"key": "Enter", "prompt_cache_key": "conversation-12345", "signature": TAIL, "author": "Ada Lovelace"},
        {"properties": {"password": {"type": "string", "description": "Their password"}}, "required": ["password"]},
        {"content": [{"token": "internationalization", "logprob": -0.1}]},
        "def login(password: str, token=token):\n    self.secret = settings.secret\n    api_key = read_key(path)",
        'if password == other: API_KEY="${API_KEY}"; token = "("',
        'API_KEY = os.getenv("API_KEY")\nconst API_KEY = process.env.API_KEY;\nSECRET = None\nself.password = value\n',
        'x = getpass("Password: ") + bar("z"); Token::Identifier(x); Password::new(x); fn f(api_key: Option<String>)',
        "test_password::test_x PASSED\n  --password PASSWORD\n  password: the one to log in with\nPWD=/home/ada",
        {"js-cookie": "^3.0.5", "file": 'see {"jsonwebtoken": "9.0.2"}', "run": "docker run -u 1000:1000"},
        {"password": {"default": "", "description": "Any {text}", "type": "string"}},
        "The task-scheduler-configuration2 uses sk-learn-style-estimators. See https://example.com:8080/a@b",
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_no_credential_is_left_alone(innocent):
    assert masked(innocent) == innocent


def test_extra_names_are_masked_in_any_spelling():
    given = {
        "customerSsn": "078-05-1120",
        "card": 4111111111111111,
        "Größe": "xl",
        "text": "card: abc\ngröße: xl",
        "cards": "x",
    }
    expected = {
        "customerSsn": "***",
        "card": "***",
        "Größe": "***",
        "text": "card: ***\ngröße: ***",
        "cards": "x",
    }
    assert masked(given, sensitive_keys=" customer_ssn,CARD, größe,") == expected


@pytest.mark.parametrize("listed", ["card number, iban, ssn, größe", "card_number\r\nIBAN\nssn\nGröße\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My card number: 4000000566556656", "My card number: ***"),
        ("**Card Number**: 4000 0005 6655 6656\nThanks", "**Card Number**: ***\nThanks"),
        ("cardNumber = '4000 0005'; x = 1", "cardNumber = '***'; x = 1"),
        ("iban: DE89 3704 0044 0532 0130 00\r\nname: Ann", "iban: ***\r\nname: Ann"),
        ("iban: DE89 3704, 0044, name: Ann", "iban: ***, name: Ann"),
        ("ssn: 987-65-4321", "ssn: ***"),
        ("SSN=987.65.4321 next=1", "SSN=*** next=1"),
        ("/pay?ssn=987654321&page=2", "/pay?ssn=***&page=2"),
        ("pay --iban DE89 3704 --now", "pay --iban *** --now"),
        ("<iban>DE89 3704</iban>", "<iban>***</iban>"),
        ("GRÖSSE und Größe: 1,80 m", "GRÖSSE und Größe: ***"),
        ('{"note": "iban: DE89 3704\\nBye", "ssn": null}', '{"note": "iban: ***\\nBye", "ssn": null}'),
        ('{"ssn": "12.03.1990", "a": "ssn: 1 2"}', '{"ssn": "***", "a": "ssn: ***"}'),
        ("{'ssn': 987654321, 'a': 1}", "{'ssn': ***, 'a': 1}"),
        *((same, same) for same in ("The iban is wrong", "taliban: a group", "ssn_count: 3", "iban:\nnext line")),
    ],
)
def test_the_value_of_a_listed_field_is_masked_whole(listed, text, expected):
    assert masked([text], sensitive_keys=listed) == masked([expected], sensitive_keys=listed) == [expected]


def test_masking_twice_changes_nothing_more():
    """A replay compares a request that was masked once with one that was masked twice."""
    leads = ("", "api_key=", "token: ", "Authorization: Bearer ", "password = ", "--secret ", "MY_KEY=", '{"jwt": "')
    once = masked([f"{lead}{secret} and more" for lead in leads for secret in (*SHAPED, TAIL)])
    assert masked(once) == once


@pytest.mark.parametrize(
    "name", ["gpt-oss:20b", "auth:login-test-1", "jwt:fix-1234567890", "sk-learn-compatible", "a" * 64]
)
def test_an_ordinary_label_stays_as_it_was_sent(name):
    assert PrivacyFilter.create(LoggingSettings()).label(name) == name


@pytest.mark.parametrize(
    "label", [f"sk-proj-{TAIL}", f"run-sk-ant-{TAIL}", f"/v1/responses/sk-{TAIL}", f"api_key={TAIL}", f"ssn:{TAIL}"]
)
def test_a_secret_in_a_label_or_a_header_is_masked(label):
    privacy = PrivacyFilter.create(LoggingSettings(sensitive_keys="ssn"))
    assert TAIL not in str([privacy.label(label), privacy.headers({"x-note": label}), privacy.headers({label: "1"})])


def test_log_probabilities_do_not_spell_out_a_masked_secret():
    def kept(text):
        scraps = [{"token": text[at : at + 4], "logprob": 0, "bytes": [1]} for at in range(0, len(text), 4)]
        reply = json.dumps({"content": text, "logprobs": scraps}).encode()
        return [
            scrap["token"]
            for scrap in json.loads(PrivacyFilter.create(LoggingSettings()).response(reply).assemble())["logprobs"]
        ]

    assert (kept("Hello!"), set(kept(SHAPED[0]))) == (["Hell", "o!"], {"***"})


def test_a_name_that_is_repeated_hides_no_secret():
    body = b'{"password": "first-secret", "pad": "%s", "password": "second"}' % (b"x" * 600)
    assert PrivacyFilter.create(LoggingSettings()).body(body).assemble().count(b'"password": "***"') == 2


def test_headers_are_masked_by_name_and_by_shape():
    given = {"cookie": "session=123456789", "x-team": "abcdefghij", "x-note": f"sk-{TAIL}", "x-auth-token": "short"}
    expected = {"cookie": "***", "x-team": "***", "x-note": "sk-***WxYz", "x-auth-token": "***"}
    assert PrivacyFilter.create(LoggingSettings(sensitive_keys="team")).headers(given) == expected
    assert PrivacyFilter.create(LoggingSettings(mask_sensitive_data=False)).headers(given) == given | {"cookie": "***"}


def test_headers_that_were_seen_before_hide_no_secret():
    privacy, usual = PrivacyFilter.create(LoggingSettings()), {"accept": "*/*", "x-note": "a-callers-own-1234"}
    assert privacy.headers(usual) == usual
    assert privacy.with_secrets("a-callers-own-1234").headers(usual) == usual | {"x-note": "a-c***1234"}
    for _ in range(2):
        assert privacy.headers(usual | {"x-more": f"sk-{TAIL}"}) == usual | {"x-more": "sk-***WxYz"}


def test_an_escape_hides_no_key_in_json_that_is_looked_into():
    body = b'{"note":"the password is elsewhere","text":"\\u0073k-%b"}' % TAIL.encode()
    assert json.loads(PrivacyFilter.create(LoggingSettings()).body(body).assemble())["text"] == "sk-***WxYz"


SCRAPS = st.sampled_from(
    [
        "password",
        "token",
        "API_KEY",
        "=",
        ":",
        " ",
        '"',
        "'",
        "\\",
        "\n",
        "{",
        "}",
        "[",
        "]",
        "://",
        "@",
        "é",
        "\ud83d",
        "1",
    ]
)
NOISE = st.lists(SCRAPS | st.text(max_size=3), max_size=30).map("".join)


@given(NOISE, NOISE, st.sampled_from(SHAPED), st.booleans())
def test_whatever_surrounds_a_key_the_result_is_json_without_it(before, after, secret, nested):
    text = f"{before} {secret} {after}"
    shown = masked({"text": json.dumps({"inner": text}) if nested else text, "n": 1})
    assert secret not in shown["text"]
    assert shown["n"] == 1
