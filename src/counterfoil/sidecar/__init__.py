"""The proxy for one run, served by `counterfoil sidecar`. Start with `proxy.py` and docs/reference/sidecar.md."""
