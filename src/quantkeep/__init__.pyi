from .api.checking import CheckReport as CheckReport, check as check
from .api.comparing import DiffReport as DiffReport, LayerDiff as LayerDiff, diff as diff
from .api.converting import convert as convert
from .api.dequantizing import (
    dequantize as dequantize,
    dequantize_on_save as dequantize_on_save,
    dequantize_parameter as dequantize_parameter,
    dequantized_state_dict as dequantized_state_dict,
)
from .api.loading import load as load, load_extra as load_extra, load_state_dict as load_state_dict
from .api.merging import (
    LayerMerge as LayerMerge,
    MergeReport as MergeReport,
    merge_adapters as merge_adapters,
)
from .api.outputs import OutputDiff as OutputDiff
from .api.quantizing import (
    fake_quantize as fake_quantize,
    freeze as freeze,
    quantize as quantize,
    use_packed_kernels as use_packed_kernels,
)
from .api.reports import (
    InspectReport as InspectReport,
    VerifyReport as VerifyReport,
    inspect as inspect,
    verify as verify,
)
from .api.saving import save as save, save_async as save_async
from .container.layers import LayerReport as LayerReport
from .errors import (
    CheckpointNotFoundError as CheckpointNotFoundError,
    CorruptCheckpointError as CorruptCheckpointError,
    LibraryError as LibraryError,
    ModelMismatchError as ModelMismatchError,
    QuantkeepError as QuantkeepError,
    QuantkeepWarning as QuantkeepWarning,
    StorageError as StorageError,
    UnsupportedError as UnsupportedError,
    UntrustedError as UntrustedError,
    UsageError as UsageError,
)
from .integrations.lightning import LightningCheckpointIO as LightningCheckpointIO
from .integrations.switch import (
    disable_huggingface_checkpointing as disable_huggingface_checkpointing,
    enable_huggingface_checkpointing as enable_huggingface_checkpointing,
)
from .models.pickling import make_picklable as make_picklable
from .models.unpicklable import Unpicklable as Unpicklable, find_unpicklable as find_unpicklable
from .quant.packed import QuantizedTensor as QuantizedTensor
from .quant.quantizer import TensorQuantizer as TensorQuantizer
from .runtimes.served import Objection as Objection
from .tensors.storage import (
    ShardSplit as ShardSplit,
    split_into_shards as split_into_shards,
    storage_id as storage_id,
    storage_size as storage_size,
)
from .writers.plan import ConvertReport as ConvertReport

__version__: str
