"""`acsolve fit`: what fits on a card, and at what cost, from a model's config alone."""
