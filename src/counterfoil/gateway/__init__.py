"""One model call, from the client's request to its record.

Read `types`, `pipeline`, `attempts`, `provider_request`, `exchange` and `recorder`, in that order. `ports` and `hooks`
are where the rest of the program plugs in.
"""
