"""Where jobs run: the local queue, and a module for each batch system."""
