"""Stand-in commands for the batch systems that cannot be installed for a test.

They answer as the recordings do, reject what the real commands reject, and really run the script. Each
call is a new process, so these modules import little.
"""
