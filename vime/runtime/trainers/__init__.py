"""The Trainer seam: one rank of the model that learns."""
