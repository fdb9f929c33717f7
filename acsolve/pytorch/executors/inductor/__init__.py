"""Making Inductor keep to a plan, and checking that it did."""
