"""Which inputs matter, and which parameters the data rule out."""
