"""Where each weight and each tile of items lies in the cache, so that the budget is exact.

    | weights | inbox 0 | outbox 0 | inbox 1 | outbox 1 | scratch |

Every stage uses the same areas. Scratch holds what passes within a stage. With two sides, tiles
alternate between the boxes, so one can arrive and one leave while a third is computed. With one
side, tiles can be larger, but travel only during the steps that do not use their box.
"""

from collections.abc import Iterable
from itertools import accumulate

from gpucode.stream.execution.stages import Link, Stage, Step

# cuBLAS takes its fastest kernels only for aligned operands.
ALIGNMENT = 256


class Layout:
    """Offsets for tiles of `periods` periods.

    `weights[step]` holds the bounds of the step's arrays, and `slots[side][stage][link]` the start
    of a link's tile. `size` is the end of the last area; `footprint` adds what modules allocate.
    """

    def __init__(self, stages: list[Stage], periods: int, sides: int) -> None:
        self.periods = periods
        steps = [step for stage in stages for step in stage.steps]
        self.weights = {step: bounds for stage in stages for step, bounds in _weights(stage)}
        self.size = max(bounds[-1] for bounds in self.weights.values())
        self.slots: list[dict[Stage, dict[Link, int]]] = [
            {stage: {} for stage in stages} for _ in range(sides)
        ]
        for side in self.slots:
            self._add_area({stage: self._packed(stage.incoming) for stage in stages}, side)
            self._add_area({stage: self._packed(stage.outgoing) for stage in stages}, side)
        self._add_area({stage: self._scratch(stage) for stage in stages}, *self.slots)

        results = (
            sum(map(self.room, step.outputs)) for step in steps if not step.module.writes_in_place
        )
        # State declared beyond a module's weights is the module's own, and is never paged out.
        own_state = (sum(s.state - s.module.state for s in stage.steps) for stage in stages)
        self.footprint = self.size + max(results, default=0) + max(own_state)

    def room(self, link: Link) -> int:
        return _aligned(self.periods * link.nbytes)

    def _add_area(
        self, offsets: dict[Stage, dict[Link, int]], *sides: dict[Stage, dict[Link, int]]
    ) -> None:
        start = self.size
        for stage, links in offsets.items():
            for link, offset in links.items():
                self.size = max(self.size, start + offset + self.room(link))
                for side in sides:
                    side[stage][link] = start + offset

    def _packed(self, links: list[Link]) -> dict[Link, int]:
        return dict(zip(links, accumulate(map(self.room, links), initial=0), strict=False))

    def _scratch(self, stage: Stage) -> dict[Link, int]:
        """First fit: a link's room is free again once its consumer has fired."""
        offsets: dict[Link, int] = {}
        live: list[Link] = []
        for step in stage.steps:
            for link in step.outputs:
                if link in stage.outgoing:
                    continue
                offsets[link] = 0
                for other in sorted(live, key=offsets.__getitem__):
                    if offsets[link] + self.room(link) <= offsets[other]:
                        break
                    offsets[link] = offsets[other] + self.room(other)
                live.append(link)
            live = [link for link in live if link not in step.inputs]
        return offsets


def _weights(stage: Stage) -> Iterable[tuple[Step, list[int]]]:
    bounds = [0]
    for step in stage.steps:
        sizes = (_aligned(array.nbytes) for array in step.module.weights)
        bounds = list(accumulate(sizes, initial=bounds[-1]))
        yield step, bounds


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
