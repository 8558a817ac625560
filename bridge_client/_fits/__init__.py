"""What the adapters of trainers share: which fit this is, its state, and whether a resume is exact."""
