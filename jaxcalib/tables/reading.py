"""The record of what was read from a table."""

from jaxcalib.tables.table import Reading

__all__ = ["Reading"]
