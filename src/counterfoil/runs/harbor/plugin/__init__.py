"""The Harbor plug-in. It runs as `counterfoil_plugin` in Harbor's Python, so it imports nothing of Counterfoil."""
