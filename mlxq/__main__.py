"""`python -m mlxq`."""

from mlxq.cli import main

main(prog_name="mlxq")
