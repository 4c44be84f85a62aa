"""A training loop that survives the loss of ranks, and takes in their replacements."""

from .loop import run
from .sharded import ShardedState
from .state import State

__all__ = ["ShardedState", "State", "run"]
