"""Jobs, and the calls that share a correlation id or a session."""

from counterfoil.console.runs import jobs, listing, timeline

ROUTERS = (listing.readers, timeline.readers, jobs.readers, jobs.doers)
