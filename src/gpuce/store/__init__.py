"""The durable record of jobs. Only the daemon writes it."""
