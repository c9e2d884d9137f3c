"""Scripts that keep the manual and the install honest. CONTRIBUTING.md says when to run each."""
