"""Front ends for grid middleware."""
