"""The hashes, proofs and signatures that make the log verifiable, with no I/O. Start with `leaf.py` and `verifier.py`.

docs/reference/formats/ledger.md describes the formats.
"""
