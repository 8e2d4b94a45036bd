"""Runs a `counterfoil` command, and then prints its peak memory in MB."""

import os

from bench.process import status_mb
from counterfoil.cli import main

if __name__ == "__main__":
    try:
        main()
    finally:
        # What wait(2) reports would include the parent's memory at the fork.
        print(status_mb(os.getpid(), "VmHWM"))
