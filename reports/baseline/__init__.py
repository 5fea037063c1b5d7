"""What was accepted, as a run or as expectations, and the gate that holds a run to it."""
