"""`python -m jaxcalib`."""

from jaxcalib.cli import main

main()
