#!/bin/sh -e
# The starting box, spc216.gro, comes with GROMACS.
gmx -quiet solvate -cs spc216.gro -box 1.86206 -scale 0 -o start.gro
gmx -quiet grompp -f water.mdp -p water.top -c start.gro -o water.tpr
gmx -quiet mdrun -deffnm water -ntmpi 1
