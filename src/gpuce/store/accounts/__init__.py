"""Usage as accounting reads it from every store, what was imported, and what was published."""
