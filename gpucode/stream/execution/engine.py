"""What the executor needs of a device, and the CPU's version of it."""

import numpy as np

from gpucode.stream.execution.copier import Copy
from gpucode.stream.execution.stages import Link, Stage


class Engine:
    """Runs stages on the CPU, whose hardware does the caching: only the order of work matters."""

    #: Bytes copied to and from the device so far.
    bytes_moved = 0
    #: How many tiles of results may be under way before the driver must wait for one.
    depth = 0
    #: How many tiles of input are copied while an earlier one is run.
    read_ahead = 0
    running = False

    def input_tile(self, link: Link, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array to gather input items in."""
        return np.empty(shape, dtype)

    def copy(self, destination: np.ndarray, source: np.ndarray) -> Copy:
        """Begin to copy input items."""
        np.copyto(destination, source)
        return Copy()

    def run(self, stage: Stage, tiles: dict[Link, np.ndarray]) -> dict[Link, np.ndarray]:
        """Turn a tile per incoming link into one per outgoing link, which may not be ready yet."""
        for step in stage.steps:
            tiles.update(step.fire(tiles, step.module.weights, np.empty))
        return tiles

    def deliver(self, tile: np.ndarray, destination: np.ndarray) -> Copy:
        """Copy a tile of results out once it is ready, and take the tile back."""
        return self.copy(destination, tile)

    def finish(self) -> None:
        """End a run, complete or not, and take back every tile."""

    def close(self) -> None:
        """Release the device's memory."""
