"""The one owner of jobs: it takes them in, chooses which may start, and follows each attempt to its end."""
