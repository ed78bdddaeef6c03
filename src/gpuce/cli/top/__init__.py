"""`gpuce top`. Threads (`feeds`) ask the daemon (`sources`), and the `app` shows the answers (`drawing`) in `panes`."""
