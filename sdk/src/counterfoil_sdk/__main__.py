import sys

from counterfoil_sdk.cli import main

sys.exit(main())
