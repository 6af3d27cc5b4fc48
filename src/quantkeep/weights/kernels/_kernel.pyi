def widest() -> int: ...
def decode(
    width: int,
    addresses: tuple[int, ...],
    matrix: tuple[int, int, int],
    grid: tuple[int, int, int],
    codes: tuple[int, int, int, int],
    arithmetic: tuple[int, int, bool, bool, float],
    /,
) -> None: ...
def ranges(width: int, groups: tuple[int, int, int, int], low: int, high: int, /) -> None: ...
def encode(
    width: int, groups: tuple[int, int, int, int], kind: int, addresses: tuple[int, ...], /
) -> None: ...
