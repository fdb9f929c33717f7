"""The one loop that runs a step under a limit, and the ledger that keeps each device within it."""
