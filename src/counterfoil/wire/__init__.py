"""The providers' protocols: how to parse, edit, meter and translate their bytes, with no I/O.

Start with `base.WireProtocol`, the interface, and `registry`, which finds its implementations. Each protocol is a
subpackage with a `register` function. The modules beside them are what protocols share.
"""
