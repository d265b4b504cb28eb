"""`python -m arc` is the `arc` command."""

from arc.cli import main

if __name__ == "__main__":
    main(prog_name="arc")
