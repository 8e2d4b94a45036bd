"""`counterfoil` with no leaves, as the control for what the ledger costs. The product has no such switch."""

from unittest.mock import patch

from counterfoil.cli import main

if __name__ == "__main__":
    # The parts are worked out only as `add_leaves` takes them, so this leaves out their cost too.
    with patch("counterfoil.store.logs.append.add_leaves", lambda *_: None):
        main()
