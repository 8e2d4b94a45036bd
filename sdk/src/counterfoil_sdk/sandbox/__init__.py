"""The async client for agent runs and Harbor jobs."""
