"""The Logs pages: a tab for each kind of row (listing.py), and one row in full (call.py)."""

from counterfoil.console.logs import call, listing

ROUTERS = (listing.router, call.router)
