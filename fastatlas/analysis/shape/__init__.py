"""What a fitted layer and its topology say about the data's shape, and about each row's place on it.

`pieces`, `layout` and `circular_coordinates` work in the same two steps. First each chart gets a value from
the nerve alone: its piece, its position on the map, or its angle. Then the gate carries those values to the
rows. So a row's result never depends on the other rows of a call.

    checks.py        whether a layer and a topology belong together
    chart_graph.py   the nerve as a graph, with a centre for each chart
    routed_rows.py   the second step: from the charts' values to the rows'

    pieces.py        each row's connected piece
    layout.py        each row's position on a map; it uses scaling.py and packing.py
    angles.py        each row's angle on each loop; it uses loop_charts.py, chart_angles.py and cocycles.py
    orientation.py   whether the shape is orientable; it uses transitions.py
"""
