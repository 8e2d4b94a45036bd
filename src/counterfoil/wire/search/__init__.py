"""What the protocols share for web search by the gateway.

`requests` offers the model a function in place of the provider's search tool. Each call to the provider is a round, and
`merger` joins the rounds into one response. Each protocol's `search` module subclasses both.
"""
