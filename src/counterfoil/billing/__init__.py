"""Reports on usage and spend. Start at `UsageService` in `usage`."""
