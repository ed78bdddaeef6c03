"""The daemon: it decides and stores, starts on demand, and may be killed at any moment."""
