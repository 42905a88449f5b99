"""One job a file. `mlxq` exports their functions."""
