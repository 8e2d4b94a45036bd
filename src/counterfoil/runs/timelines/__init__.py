"""Builds the console's views of runs: a listing, one run or a comparison of two (`runs`), and their `steps`."""
