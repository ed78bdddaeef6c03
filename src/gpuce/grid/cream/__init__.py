"""CREAM's `glite-ce-*` commands, which speak to `gpuce serve` with a token."""
