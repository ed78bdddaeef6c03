"""Another machine's gpuce as a target."""
