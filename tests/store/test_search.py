import json

from counterfoil.access.context import OPERATOR
from counterfoil.logs.query import LogQuery
from counterfoil.logs.service import LogService
from counterfoil.store.content import search
from counterfoil.store.logs import queries
from tests.support.records import bodies, prose, record, write

SAID = {
    "a": "The Quick fox AND the near-sighted hound",
    "b": "Größe\ncafe\u0301 東京都に行く \ud83d",
    "c": json.dumps({"command": "cd\nsubmarine", "city": "Zürich"}),
    "d": f"data:image/png;base64,{'picture1/' * 200}",
    "e": f"{prose(200_000, 1)} {'z9' * 40} haystack",
}
FOUND = {
    "quick": "a",
    "HOUND quick": "a",
    "quick hou": "a",
    "hou quick": "",
    "near-sighted": "a",
    "quick größe": "",
    "GRÖSSE": "b",
    "café": "b",
    "京都": "b",
    "東京 行く": "b",
    "京 größe": "b",
    "く": "b",
    "submarine": "c",
    "zürich": "c",
    "picture1": "",
    "haystack": "e",
    "z9" * 40: "e",
    "opening": "edcba",
    "messages": "",
    "answer c": "c",
    # None of these is syntax.
    "fox AND": "a",
    "quick OR submarine": "",
    "fox NOT": "",
    "NEAR(fox hound)": "a",
    "words:fox": "",
    "*": "",
    '"quick': "a",
    "quick & !fox": "a",
    "' OR 1=1 --": "",
    "^quick*": "a",
    "\\": "",
    "q_ick": "",
}


def test_search_finds_words_in_any_turn(database):
    opening = [{"role": "user", "content": f"opening {prose(300, turn)}"} for turn in range(40)]
    for name, text in SAID.items():
        content = bodies({"messages": [*opening, {"role": "user", "content": text}]}, {"text": f"answer {name}"})
        write(database, [record(name, bodies=content)])

    def found(**query):
        return "".join(row["request_id"] for row in LogService(database, OPERATOR).listing(LogQuery(**query))["items"])

    assert {text: found(content=text) for text in FOUND} == FOUND
    assert {text: found(search=text) for text in FOUND} == FOUND
    assert found(content="opening", limit=2) == "ed"


def test_a_common_word_gives_the_same_pages_whether_or_not_the_nearest_calls_fill_them(database, monkeypatch):
    monkeypatch.setattr(search, "COMMON_BLOBS", 2)
    monkeypatch.setattr(queries, "NEAR_CALLS", 4)
    has_it = [number < 9 or number % 5 == 0 or number > 24 for number in range(30)]
    # They are written out of order, and three at a time share a moment.
    for number in sorted(range(30), key=lambda number: (number // 3 * 7 % 10, number)):
        content = bodies(f"{'often' if has_it[number] else 'seldom'} {number}")
        write(database, [record(str(number), bodies=content, timestamp_us=number // 3)])
    expected, service = [str(number) for number in range(29, -1, -1) if has_it[number]], LogService(database, OPERATOR)

    def found(**query):
        return [row["request_id"] for row in service.listing(LogQuery(**query))["items"]]

    for field in ("content", "search"):
        assert [each for page in range(1, 10) for each in found(**{field: "often"}, page=page, page_size=2)] == expected
    for place in range(2, len(expected) - 1):
        cursor = service.listing(LogQuery(content="often", limit=place + 1))["next_cursor"]
        assert found(content="often", cursor=cursor, limit=2) == expected[place + 1 : place + 3]
        assert found(content="often", before_cursor=cursor, limit=2) == expected[place - 2 : place]
    write(database, [record("late", bodies=bodies("often"))])
    assert found(content="often", after_id=28) == ["late"]
