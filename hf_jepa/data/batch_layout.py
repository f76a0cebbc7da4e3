"""How the sequence of samples is cut into batches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is cut into micro-batches and dealt to the processes."""

    micro_batch: int
    accumulation: int = 1
    processes: int = 1
    rank: int = 0

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.processes

    def first_position(self, micro_step: int) -> int:
        """Where this process's micro-batch number `micro_step`, counted from 0, starts in the stream."""
        return (micro_step * self.processes + self.rank) * self.micro_batch
