"""Read a shortest-path question, and the graph it is about, from a prompt."""

from headrace.routing.graphs.problem import AnswerForm, Edge, GraphProblem, Node, NotUnderstood, Weight
from headrace.routing.graphs.reader import read_graph

__all__ = ["AnswerForm", "Edge", "GraphProblem", "Node", "NotUnderstood", "Weight", "read_graph"]
