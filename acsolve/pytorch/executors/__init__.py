"""The ways to run a region under a plan: eagerly, or traced and then run by FX or by Inductor."""
