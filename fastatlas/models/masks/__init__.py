"""Working out which of a module's rows count. In the order of use:

- `arguments.py`: what a module's arguments are, by their names.
- `tokens.py`: the padding and the first tokens that one call's arguments mark.
- `calls.py`, `inheritance.py`: following those tokens from the model down to the module.
- `generation.py`: what `generate` knows besides.
- `layouts.py`, `trial.py`: which axes of the module's output are those tokens.
- `rows.py`: all of that as a flag for each row, or a refusal.
"""
