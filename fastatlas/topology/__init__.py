"""The shape of an atlas, read from its overlap matrix W alone."""
