"""Accelerators: a module for each vendor, the idle verdict, and claims. Runs on Python 3.9."""
