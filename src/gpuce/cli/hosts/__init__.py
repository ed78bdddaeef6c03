"""The actions of `gpuce host`."""
