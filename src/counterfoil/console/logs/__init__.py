"""The log: its tabs of rows, and one row in full."""

from counterfoil.console.logs import call, listing

ROUTERS = (listing.router, call.router)
