"""The other daemons that share the state folder: on other login nodes and workstations, and in allocations."""
