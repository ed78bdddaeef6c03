"""The daemon's side of remote callers: tokens, what their jobs may ask for, and their files."""
