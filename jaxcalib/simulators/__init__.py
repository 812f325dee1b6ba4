"""Start outside programs, and read their outputs."""
