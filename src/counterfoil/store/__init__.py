"""The journal and the database. This is the only package that contains SQL.

A record is written to `journal/` first, and from there to the database by `logs/append.py`. `schema.py` has the tables.
"""
