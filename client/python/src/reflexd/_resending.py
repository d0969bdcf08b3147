"""When a reply is overdue, and whether a session can afford to send its step again.

docs/api.md states the rules, which the C++ client follows too.
"""

import math

_FIRST_SAMPLES = 8
_LEAST_MARGIN = 0.0015
_USUAL_STALL = 0.005
_MOST_CREDIT = 16.0
_MOST_RESENDS_OF_A_STEP = 4


class ResendPolicy:
    def __init__(self) -> None:
        self._samples = 0
        self._mean = math.inf
        self._deviation = 0.0
        self._credit = self._credit_to_waste = _MOST_CREDIT

    @property
    def knows_round_trips(self) -> bool:
        return self._samples == _FIRST_SAMPLES

    def next_time(self, now: float, began: float, deadline: float) -> float:
        """When a sending at `now` is overdue, if another could still be in time."""
        if self._samples < _FIRST_SAMPLES:
            return math.inf
        # However uneven the link, a short deadline leaves time for several tries.
        timeout = deadline - began
        margin = min(4 * self._deviation, timeout / 4 - self._mean)
        # A long one can wait out the stalls of a busy computer.
        least = min(max(timeout / 8, _LEAST_MARGIN), _USUAL_STALL)
        time = now + self._mean + max(margin, least)
        return time if time + self._mean < deadline else math.inf

    def note_round_trip(self, seconds: float) -> None:
        if self._samples < _FIRST_SAMPLES:
            self._samples += 1
            self._mean = min(self._mean, seconds)
            self._deviation = self._mean / 4
        else:
            # A lost packet says nothing of the round trip.
            error = min(seconds - self._mean, max(4 * self._deviation, _LEAST_MARGIN))
            self._deviation += (abs(error) - self._deviation) / 4
            self._mean += error / 8

    def can_resend(self, resends_of_step: int) -> bool:
        has_credit = min(self._credit, self._credit_to_waste) >= 1
        return has_credit and resends_of_step < _MOST_RESENDS_OF_A_STEP

    def note_resend(self) -> None:
        self._credit -= 1
        self._credit_to_waste -= 1

    def note_answer(self, useful_resends: int) -> None:
        """All of a step's resends are useful if one of them brought the answer.

        A slow server, unlike a lossy link, answers the first sending first.
        """
        self._credit = min(self._credit + 1 / 3, _MOST_CREDIT)
        earned = 0.1 + useful_resends
        self._credit_to_waste = min(self._credit_to_waste + earned, _MOST_CREDIT)

    def note_overload(self) -> None:
        self._credit = 0
