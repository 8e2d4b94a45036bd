"""Prints untrusted text with its control characters escaped."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str) -> None:
    print(printable(text), flush=True)
