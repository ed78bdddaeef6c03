"""IBM Spectrum LSF. Version 10 has an option for GPUs; 8 and 9 count them as resources of the site."""
