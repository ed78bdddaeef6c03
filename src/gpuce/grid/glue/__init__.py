"""The site in GLUE 2: `description` builds the 2018 model, and `ldif` renders it for a BDII."""
