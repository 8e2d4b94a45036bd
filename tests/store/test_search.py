import json

from counterfoil.services.log_query import LogQuery
from counterfoil.services.logs import LogService
from counterfoil.services.scope import OPERATOR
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
