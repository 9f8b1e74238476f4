"""Local rules, which learn without targets. `unsupervised` runs them; `hebbian` and `profiles` are the rules."""
