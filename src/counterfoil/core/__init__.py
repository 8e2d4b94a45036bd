"""Small values and helpers that every other package shares: errors, money, usage, budgets, times and ids."""
