"""`etsuite watch`: keeps torch imported, and after each save runs the cases that the save can break."""
