"""The page of a description: one HTML file that needs no network.

contents.py   the data that the page holds
positions.py  where each chart lies on the map
writing.py    joins that data with template.html, styles/ and scripts/

The scripts build one view at a time, from the address. They put the data's text only into text nodes.
"""
