"""Jobs, devices, states and receipts. Imports nothing else of gpuce."""
