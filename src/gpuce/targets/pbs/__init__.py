"""The PBS family. Torque and OpenPBS have commands of the same names, whose options mean different things."""
