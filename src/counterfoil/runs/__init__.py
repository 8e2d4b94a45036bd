"""Runs agent jobs in sandboxes, and records what they did and what they cost.

Follow a job in this order: `submission` stores it, `dispatcher` queues it, `job` takes it through its phases, `trials`
runs each trial through `harbor`, and `publishing` saves the artifacts.
"""
