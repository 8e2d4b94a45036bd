"""Smart routing: the virtual models `fast`, `auto` and `best` stand for a model of the pool."""
