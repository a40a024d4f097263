"""Plimsoll from Python: a model over a list or a table, and plans. The binary does the work."""

from .child import Error, binary
from .model import Model
from .plans import Plan, plan
from .results import Column, Trial

__all__ = ["Column", "Error", "Model", "Plan", "Trial", "binary", "plan"]
