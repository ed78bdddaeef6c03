"""Setting up a site for `gpuce site init`, and checking that set-up for `gpuce doctor`.

`plan` says which files and links a site should have. `init` makes them and starts the services, and `checks` compares
the machine with the same plan.
"""
