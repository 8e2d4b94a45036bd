"""The routes under /api. They hold no logic of their own."""
