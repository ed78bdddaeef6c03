"""For testing targets, here and in plug-ins. Needs pytest."""
