"""What the runner asks of a library."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from runner.cases import Case

Call = Callable[[], object]


class Backend(ABC):
    """Every rank makes the same calls. After an error it is not closed, since that could block."""

    @abstractmethod
    def describe(self) -> str:
        """The library, and the route that tensors take through it."""

    @abstractmethod
    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        """Prepares all that it can, so that only the call itself is timed."""

    @abstractmethod
    def barrier(self) -> None: ...

    def supports(self, case: Case) -> bool:
        return True

    def close(self) -> None:
        self.barrier()
