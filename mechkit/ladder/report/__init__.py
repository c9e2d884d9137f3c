"""What a study leaves for its reader: the claim, the verdicts and the page."""
