"""The policy that decides which waiting job gets which devices. It is pure: no I/O and no clock."""
