"""Finding the layers that have weights, and what each one's kernel also computes."""
