"""Save, load and export."""
