"""`gpuce stdio`: the front end on a host that a laptop reaches over SSH."""
