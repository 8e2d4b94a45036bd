"""Reads names.txt, and the names that the product has today."""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA_FILES = (".toml", ".yaml", ".json")


def documented():
    """Return the sections of names.txt, each a list of (name, part). The part is "" for the name itself."""
    sections = {}
    for line in Path(__file__).with_name("names.txt").read_text().splitlines():
        if line.startswith("["):
            entries = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            name, _, parts = line.partition(": ")
            entries += [(name, part) for part in ("", *parts.split()) if (name, part) not in entries]
    return sections


def flags_in(help_text):
    """Return the flags that a help page defines, leaving out those that its prose only mentions."""
    defined = re.findall(r"^(?:│[ *]{1,4}| {2})((?:-[\w-]+[,\s]+)+)", help_text, re.MULTILINE)
    return {flag for each in defined for flag in re.findall(r"-[\w-]+", each)}


def operations_in(document):
    """Return the operations of an OpenAPI document, by method and path."""
    return {
        f"{method.upper()} {path}": each for path, item in document["paths"].items() for method, each in item.items()
    }


def query_parameters(operation, document):
    shared = document["components"].get("parameters", {})
    listed = operation.get("parameters", ())
    resolved = [shared[each["$ref"].rpartition("/")[2]] if "$ref" in each else each for each in listed]
    return [each["name"] for each in resolved if each["in"] == "query"]


@cache
def _nodes():
    return [node for path in ROOT.glob("src/**/*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


@cache
def strings_in_source():
    """Return the server's whole string constants, and the words of its data files. Prose does not count."""
    values = [node.value for node in _nodes() if isinstance(node, ast.Constant)]
    strings = {each.decode("latin-1") if isinstance(each, bytes) else each for each in values}
    for path in ROOT.glob("src/**/*"):
        if path.suffix in DATA_FILES and path.name != "responses.yaml":  # which only describes
            strings.update(re.findall(r"[\w.-]+", path.read_text()))
    return strings


def fields_in_source():
    """Return the names of class fields and keyword arguments, which become keys when a value is serialized."""
    members = [member for node in _nodes() if isinstance(node, ast.ClassDef) for member in node.body]
    fields = {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    return fields | {node.arg for node in _nodes() if isinstance(node, ast.keyword)}


def classes_in_source():
    return {node.name for node in _nodes() if isinstance(node, ast.ClassDef)}
