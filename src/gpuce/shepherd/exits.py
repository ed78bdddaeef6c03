"""The exit statuses of a batch script that could not start its job. They come back even if nothing can be written."""

# The node has no Python that will do.
NO_PYTHON = 123
# It sees the batch's folder, and cannot write there.
UNWRITABLE = 122
UNWRITABLE_AND_NO_PYTHON = 121
# It does not see that folder.
UNSEEN = 125
