"""How patient the referee is with one product. The master and the simulator both ask here."""

from gpucode.protocol.referee import Policy

_HOLD_BACK_RESIDENT, _HOLD_BACK_ONE_OFF = 1e-3, 20e-3
"""Seconds. A one-off product has to encode first, so it needs a later peer to make that pay."""
_SLOWEST_CPU, _SLOWEST_GPU = 1e9, 5e10
"""Multiply-adds a second that even a slow device manages."""


def choose_policy(
    limit: float,
    *,
    safeguards: bool,
    resident: bool,
    injected_delays: bool,
    on_gpu: bool,
    subtask_work: float,
    taking_turns: int,
    subtask_seconds: float | None,
    reorders_copies: bool = False,
) -> Policy:
    """
    Args:
        limit: The largest amplification to accept.
        subtask_work: In multiply-adds.
        taking_turns: How many workers may share one device; 1 if each has its own.
        subtask_seconds: As measured on an earlier product of the same kind.
    """
    hold_back: float | None
    if injected_delays:
        hold_back = None  # They stand for workers with devices of their own.
    elif resident:
        hold_back = _HOLD_BACK_RESIDENT if taking_turns > 1 else None
    else:
        hold_back = _HOLD_BACK_ONE_OFF
    longest = subtask_work * taking_turns / (_SLOWEST_GPU if on_gpu else _SLOWEST_CPU)
    return Policy(limit, safeguards, hold_back, subtask_seconds, longest, reorders_copies)
