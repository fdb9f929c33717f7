# The interval model of the Moccasin paper, for small graphs. Takes a peak.
name: moccasin
executions: 2 # of any one op, at most
method: seeded # or paper, for CP-SAT alone with no plan to start from
