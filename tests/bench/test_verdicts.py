import pytest

from bench.errors import BenchError
from bench.load import check_reply
from bench.mock import END_OF_STREAM, TOKENS, delta
from bench.results import GatewayResult, targets

FIRST, SECOND, THIRD = (delta({"content": token}) for token in TOKENS[:3])
CHUNKS = FIRST + SECOND + THIRD


def test_a_whole_stream_is_good():
    check_reply(200, CHUNKS + END_OF_STREAM, chunks=3)


@pytest.mark.parametrize(
    ("status", "reply", "chunks"),
    [
        pytest.param(502, CHUNKS + END_OF_STREAM, 3, id="error status"),
        pytest.param(200, b'{"error": {}}', None, id="error inside a 200"),
        pytest.param(200, b'{"choices": [{"message": {"content": ""}}]}', None, id="empty answer"),
        pytest.param(200, FIRST + THIRD + END_OF_STREAM, 3, id="lost chunk"),
        pytest.param(200, FIRST + THIRD + SECOND + END_OF_STREAM, 3, id="chunks out of order"),
        pytest.param(200, CHUNKS, 3, id="unfinished stream"),
    ],
)
def test_a_bad_reply_fails_the_run(status, reply, chunks):
    with pytest.raises(BenchError):
        check_reply(status, reply, chunks)


def test_targets_are_met_or_missed():
    def result(small, agent, start, idle):
        figures = {"small.cpu_us": small, "agent.cpu_us": agent, "start_s": start, "idle_mb": idle}
        return GatewayResult("1", calls=0, rows=None, figures=figures, rounds={})

    results = {"everything": result(100, 200, 2.5, 90), "litellm": result(2000, 2000, 10, 300)}
    results |= {"counterfoil": result(10, 10, 1, 200), "smg": result(50, 250, 0.1, 50)}
    verdicts = [(target.measured, target.met) for target in targets(results)]
    assert verdicts == [
        ("1/20.0", True),
        ("1/10.0", False),
        ("", None),
        ("80%", True),
        ("200%", False),
        ("80%", False),
        ("", None),
        ("2.50 s", False),
        ("90 MB", True),
    ]
