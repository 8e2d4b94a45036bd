"""The optional Presidio check for personal data. It downloads nothing, and reports only the kinds that it finds."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

MIN_SCORE = 0.4
# Nearly every text names one of these, and none is personal by itself.
IMPERSONAL = {"DATE_TIME", "ORGANIZATION", "URL"}
# spaCy's memory grows with the text, and it refuses a million characters.
CHUNK_CHARS = 20_000
OVERLAP = 200


class Presidio:
    """Presidio with an English spaCy model, given as an installed package or a directory, and loaded on first use."""

    def __init__(self, model: str) -> None:
        if not find_spec("presidio_analyzer"):
            raise ValueError("Presidio was asked for and is not installed. Install counterfoil-sdk[presidio].")
        if not (Path(model, "config.cfg").is_file() or (model.isidentifier() and find_spec(model))):
            raise ValueError(f"The spaCy model {model!r} is neither an installed package nor a model's directory.")
        self._model = model
        self._lock = Lock()
        self._analyzer: Any = None

    def kinds(self, text: str) -> set[str]:
        """Return the kinds of personal data in a text, such as presidio:person."""
        text = text.encode(errors="replace").decode()  # spaCy refuses lone surrogates.
        with self._lock:
            self._analyzer = self._analyzer or _load(self._model)
            kinds = {
                result.entity_type
                for start in range(0, len(text), CHUNK_CHARS)
                for result in self._analyzer.analyze(text[start : start + CHUNK_CHARS + OVERLAP], language="en")
            }
        return {f"presidio:{kind.lower()}" for kind in kinds - IMPERSONAL}


def _load(model: str) -> Any:
    presidio = import_module("presidio_analyzer")
    engine = import_module("presidio_analyzer.nlp_engine").SpacyNlpEngine([{"lang_code": "en", "model_name": model}])
    # Presidio's own loader would download a model that it cannot find.
    engine.nlp = {"en": import_module("spacy").load(model, exclude=["parser"])}
    analyzer = presidio.AnalyzerEngine(nlp_engine=engine, default_score_threshold=MIN_SCORE)
    # This one downloads the list of public suffixes, and our own rule finds addresses anyway.
    analyzer.registry.remove_recognizer("EmailRecognizer")
    return analyzer
