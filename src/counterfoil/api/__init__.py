"""The HTTP routes for everything except model calls: management, logs, jobs and SDK records.

Routes only call services, and hold no logic of their own. Start at app.py. A new route needs a rule in permissions.py
and a response type in responses.yaml.
"""
