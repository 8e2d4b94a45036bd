"""The formats and the arithmetic that make history provable. docs/reference/formats/ledger.md describes them."""
