"""Decides whether a model becomes the champion.

`evidence` measures the model against its rivals, with the intervals of `bootstrap`. `policy` holds the rules that turn
those measurements into a decision. `verdict` applies the rules, given what the registry already holds.
`side_by_side` takes the same measurements of any two models, for a person.
"""
