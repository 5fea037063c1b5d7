"""A .pte that someone else built: its files, whether it is the flow's kind of program, and the stages that judge it."""
