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
