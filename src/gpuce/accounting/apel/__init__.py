"""Accounting records for APEL, written where its sender, SSM, picks them up."""
