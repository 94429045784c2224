"""References, and the projection of new samples on them."""
