"""`python -m imgsvd`."""

from imgsvd.cli import main

if __name__ == "__main__":
    main(prog_name="imgsvd")
