"""How many devices a model needs, and how much of each. A device's room is its budget less a context."""

from collections.abc import Sequence


def share(total: int, count: int) -> int:
    return -(-total // count)


def fits(total: int, count: int, rooms: Sequence[int]) -> bool:
    return sum(room >= share(total, count) for room in rooms) >= count


def count_for(total: int, gpus: int, rooms: Sequence[int]) -> int:
    """`gpus` as declared, or for 0 the fewest that fit. Libraries split a model over a power of two."""
    count = gpus or 1
    while not gpus and count < len(rooms) and not fits(total, count, rooms):
        count *= 2
    return count
