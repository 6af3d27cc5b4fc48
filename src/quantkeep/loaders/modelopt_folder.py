"""Adding ``modelopt_state.pth`` to the checkpoint that it lies beside."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantkeep.container.layers import geometry_of
from quantkeep.container.reader import Checkpoint
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.errors import LibraryError, UnsupportedError
from quantkeep.formats.detect import foreign_config
from quantkeep.formats.modelopt_names import STORED_AS, StoredAs
from quantkeep.formats.protocol import StoredFiles
from quantkeep.loaders.torch_files import read_settings
from quantkeep.models.config import build_skeleton
from quantkeep.models.moves import Run, keeps_names, loading_moves


def with_modelopt_state(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    if isinstance(state := read_settings(path), dict):
        state[STORED_AS] = {}
        # The reader refuses whatever it then cannot find under the model's own names.
        with suppress(ImportError, LibraryError, UnsupportedError):
            state[STORED_AS] = _stored_as(checkpoint)
    return replace(checkpoint, pickled={**checkpoint.pickled, MODELOPT_STATE: state})


def _stored_as(checkpoint: Checkpoint) -> StoredAs:
    recorded = foreign_config(StoredFiles(checkpoint).config)
    if not recorded or recorded.library != "transformers" or keeps_names(recorded.config):
        return {}
    shapes = {key: geometry_of(checkpoint, key)[1] for key in checkpoint.homes}
    model = build_skeleton(recorded, checkpoint.path, False, checkpoint)
    found = {}
    for key, move in loading_moves(model, shapes).items():
        whole = [Run(run.key, 0, math.prod(shapes[run.key][:-1])) for run in move.runs]
        runs = [run.key for run in whole] if whole == list(move.runs) else []
        found[key] = runs if move.compute else list(move.sources)
    return found
