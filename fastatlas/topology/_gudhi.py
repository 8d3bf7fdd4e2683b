"""What we use of GUDHI. It has no wheel for Linux on Arm, so there fastatlas is installed without it."""

try:
    from gudhi import SimplexTree
    from gudhi.flag_filtration.edge_collapse import reduce_graph
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "This call needs GUDHI 3.10 or newer: pip install gudhi. "
        "On Linux for Arm, where it has no wheel, build it from its source (https://gudhi.inria.fr).",
        name="gudhi",
    ) from error

__all__ = ["SimplexTree", "reduce_graph"]
