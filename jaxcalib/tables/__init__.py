"""Users' tables: find them in files, and read their columns by name."""
