"""Scores for generated text: rules, a judge, and how far the judge agrees with a person."""
