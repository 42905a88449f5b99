"""From a plan to a finished folder. `run.make` is the whole of it."""
