"""Whose lease has run out.

Redis has only a wall clock, which steps when it is corrected or its machine resumes. So a lease counts as
over once this worker has seen it go unrenewed for long enough, on its own monotonic clock.
"""

import secrets
from collections.abc import Mapping


def new_worker_id(lease: float) -> str:
    """It ends in the length of the lease, which workers may set differently."""
    return f"{secrets.token_hex(8)}-{lease:.1f}"


class Leases:
    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._seen: dict[tuple[bytes, bytes], float] = {}  # by worker and stored end: when it is over

    def over(self, ends: Mapping[bytes, bytes], server_now: float, now: float) -> list[tuple[bytes, bytes]]:
        """Of `ends`, which are by worker and on the server's clock, those to take over."""
        self._seen = {
            (worker, end): self._seen.get((worker, end)) or now + self._left(worker, float(end) - server_now)
            for worker, end in ends.items()
        }
        return [lease for lease, over_at in self._seen.items() if now >= over_at]

    def _left(self, worker: bytes, by_server: float) -> float:
        """Half a lease is three renewals."""
        try:
            lease = float(worker.partition(b"-")[2])
        except ValueError:  # another release's id
            return max(by_server, self._lease / 2)
        return min(max(by_server, lease / 2), lease)
