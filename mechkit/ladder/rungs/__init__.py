"""Each rung's rule, as a function of arrays and results. Nothing here runs a model, so the rules
can be tried on simulated studies whose truth is known."""
