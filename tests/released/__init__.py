"""Files that released commits wrote, in a folder for each commit. They stand for users' own files.

Each `write_*.py` script is run once for a release, with that commit on the path.
Never run one again over a folder that exists.
"""
