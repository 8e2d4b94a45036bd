"""The formats and the arithmetic that make history provable. docs/ledger-formats.md describes them."""
