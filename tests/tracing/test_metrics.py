import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from counterfoil.core.errors import StoreUnavailable
from counterfoil.tracing.metrics import MAX_MODELS, Metrics
from tests.support.gateway import eventually
from tests.support.otlp import metric
from tests.support.people import add_member, bearer
from tests.support.records import record
from tests.support.samples import CHAT, completion


def test_calls_are_counted(traced, provider):
    model = "gpt-4o-mini-2024-07-18"
    provider.script = CHAT.script
    for stream in (False, True):
        CHAT.call(traced, model=model, stream=stream)
    provider.replies({}, status=429)
    CHAT.call(traced, model=model)
    CHAT.call(traced, model="never-served")
    provider.replies(completion(model='odd "name"\\'))
    CHAT.call(traced, model='odd "name"\\')

    def of_model(name, **labels):
        return metric(traced, name, protocol="chat", provider="mock", model=model, **labels)

    assert (of_model("calls_total", status="200"), of_model("calls_total", status="429", outcome="failure")) == (2, 1)
    assert (of_model("tokens_total", bucket="input"), of_model("tokens_total", bucket="output")) == (200, 40)
    assert of_model("cost_usd_total", source="computed") == pytest.approx(2 * CHAT.cost_usd)
    assert (of_model("call_duration_seconds_bucket", le="600.0"), of_model("time_to_first_token_seconds_count")) == (
        3,
        1,
    )
    assert metric(traced, "unpriced_calls_total", model='odd "name"\\') == 1
    assert "never-served" not in traced.http.get("/metrics").text


def test_an_open_call_shows_until_it_ends(traced, provider):
    go_on = threading.Event()
    provider.script = lambda exchange: go_on.wait(30) and exchange.reply(CHAT.reply)
    with traced.send_raw(CHAT.path, CHAT.request):
        eventually(lambda: metric(traced, "open_calls") == 1)
        assert metric(traced, "journal_backlog_bytes") > 0
        go_on.set()
        eventually(lambda: metric(traced, "open_calls") == metric(traced, "journal_backlog_bytes") == 0)


def test_it_takes_an_admin_or_an_auditor(traced):
    auditor = traced.new_key("scraper", member=add_member(traced, "prometheus", role="auditor"))
    keys = (auditor, traced.new_key("no-scraper"))
    assert [traced.http.get("/metrics", headers=bearer(key)).status_code for key in keys] == [200, 403]


def samples_of(metrics, name):
    families = text_string_to_metric_families(metrics.text().decode())
    return [sample for family in families for sample in family.samples if sample.name == f"counterfoil_{name}"]


def test_model_names_are_bounded():
    metrics = Metrics()
    for number in range(MAX_MODELS + 50):
        metrics.count(record(str(number), model=f"model-{number}"))
    counts = {sample.labels["model"]: sample.value for sample in samples_of(metrics, "calls_total")}
    assert (len(counts), counts["other"]) == (MAX_MODELS + 1, 50)


def test_a_gauge_that_cannot_be_read_spoils_no_other():
    def unreadable():
        raise StoreUnavailable("down")

    metrics = Metrics()
    metrics.gauge("rows", "Rows.", unreadable)
    metrics.gauge("jobs", "Jobs.", lambda: {"queued": 2}, label="status")
    assert [(sample.labels, sample.value) for sample in samples_of(metrics, "jobs")] == [({"status": "queued"}, 2)]
