"""`python -m fastatlas`."""

from fastatlas.cli import main

main(prog_name="fastatlas")
