"""Read a question about paths, and the graph that it is about, from a prompt."""

from headrace.routing.graphs.problem import MAX_PATHS, Edge, GraphProblem, Node, NotUnderstood
from headrace.routing.graphs.reader import read_graph

__all__ = ["MAX_PATHS", "Edge", "GraphProblem", "Node", "NotUnderstood", "read_graph"]
