"""The file formats that Counterfoil reads and writes, one module each. See docs/reference/formats/."""
