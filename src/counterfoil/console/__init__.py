"""The web console: HTML pages that are rendered on the server, from the same services as the API.

Start at app.py. Each section of the navigation has a module and a directory of templates.
"""
