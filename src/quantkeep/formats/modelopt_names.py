"""``modelopt_state.pth`` has the live model's names, and ``save_pretrained`` changes the files'."""

from collections.abc import Mapping

from quantkeep.container.manifest import join

STORED_AS = "_stored_as"
"""Where the loader adds a ``StoredAs`` to the state."""

StoredAs = Mapping[str, list[str]]
"""For a key of the model, the stored tensors that are its rows in order. None, if none are."""


class Names:
    def __init__(self, stored_as: StoredAs) -> None:
        self._modules: dict[str, str] = {}
        for key, homes in stored_as.items():
            if len(homes) == 1:
                self._learn(key, homes[0])
        self._pieces = {self.stored(k): homes for k, homes in stored_as.items() if len(homes) != 1}

    def _learn(self, live: str, stored: str) -> None:
        """What renames a tensor renames the modules above it, as far as their ends agree."""
        while live:
            self._modules.setdefault(live, stored)
            (live, _, own), (stored, _, other) = live.rpartition("."), stored.rpartition(".")
            if own != other:
                return

    def stored(self, name: str) -> str:
        """Rename a module or a tensor, as the nearest one above it that the files know of."""
        above = name
        while above and above not in self._modules:
            above = above.rpartition(".")[0]
        return join(self._modules.get(above, ""), name[len(above) :].lstrip(".")).rstrip(".")

    def pieces(self, key: str) -> list[str] | None:
        """For a renamed key, the tensors that it was cut into, or ``None`` if it is whole."""
        return self._pieces.get(key)
