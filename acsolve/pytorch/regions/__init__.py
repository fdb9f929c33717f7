"""What every executor needs of a region: finding it, measuring it, and running a call again."""
