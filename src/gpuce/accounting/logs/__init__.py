"""The batch systems' own accounting logs. `importer` reads them, and each format is a module."""
