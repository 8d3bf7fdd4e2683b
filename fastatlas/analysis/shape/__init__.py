"""The shape that a fitted atlas shows: angles around its loops, and its orientation."""
