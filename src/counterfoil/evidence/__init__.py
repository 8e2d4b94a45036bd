"""Proves what the ledger contains. Start at `checkpoints`, whose signatures `proofs` and `bundles` rely on."""
