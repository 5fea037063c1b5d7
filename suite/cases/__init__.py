"""Cases, and the vocabulary that declares them."""
