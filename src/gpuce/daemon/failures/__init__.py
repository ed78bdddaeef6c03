"""Understanding failures: what a job said last, which jobs failed alike, and what to ask for next time."""
