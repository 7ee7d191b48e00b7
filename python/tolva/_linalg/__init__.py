"""What tolva.linalg is made of."""
