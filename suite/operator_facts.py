"""What etsuite knows about each operator. It imports no torch."""
