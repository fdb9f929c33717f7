"""Hand each weight's gradient over as soon as it is complete, and not when backward ends.

`extraction.sinks` finds the gradients and tells the planner what they no longer hold. The emitter
puts one of `ops` after each. At run time, `delivery` does with it what autograd would have done.
"""
