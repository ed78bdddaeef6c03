"""Scripts for Slurm's `sbatch`: their `#SBATCH` lines, and the job options that those stand for."""
