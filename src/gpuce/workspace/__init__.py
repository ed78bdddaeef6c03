"""A workspace: a project's files by content, a private copy for one submission, and new files brought back.

`listing` chooses the files and `freezing` copies them, at submission. `links` completes the copy when a job starts,
and `returning` brings back what has changed when it ends. All of it blocks, and runs as the project's owner.
"""
