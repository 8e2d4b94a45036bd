import json
import subprocess
from pathlib import Path

import pytest
from counterfoil_sdk.rules import Scanner

from tests.support.programs import TOOLS, missing

PYTHON = TOOLS / "presidio/bin/python"
MODEL = TOOLS / "spacy-model/en_core_web_sm/en_core_web_sm-3.8.0"
PROGRAM = """
import json, sys
from counterfoil_sdk.rules import Scanner

report = {"network": []}

def refuse_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        report["network"].append(event)
        raise OSError("no network")

sys.addaudithook(refuse_network)
try:
    Scanner(presidio_model="en_core_web_lg")
except ValueError as error:
    report["absent"] = str(error)
scanner = Scanner(presidio_model=sys.argv[1])
report["loaded_early"] = "spacy" in sys.modules
report["personal"] = scanner.pii_signals("Margaret Thompson lives in Chicago. Write to mt@fernmail.com. \\ud800")
report["plain"] = scanner.pii_signals("Please sort the list by Friday.")
print(json.dumps(report))
"""


def test_presidio_adds_only_kinds_and_uses_no_network(tmp_path):
    if not (PYTHON.exists() and MODEL.exists()):
        missing("Presidio or its model is not installed; run scripts/install-test-tools")
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[3] / "sdk/src")}
    done = subprocess.run([PYTHON, "-c", PROGRAM, MODEL], env=environment, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {
        "network": [],
        "absent": "The spaCy model 'en_core_web_lg' is neither an installed package nor a model's directory.",
        "loaded_early": False,
        "personal": ["email", "presidio:location", "presidio:person"],
        "plain": [],
    }


def test_asking_for_presidio_without_the_extra_names_the_extra():
    with pytest.raises(ValueError, match=r"counterfoil-sdk\[presidio\]"):
        Scanner(presidio_model="en_core_web_sm")
