"""What clients and the daemon agree on. The quick commands load it, so it uses only the standard library."""
