"""Writing a graph as the source of a torch module. Nothing here imports torch.

`preparation` leaves only operators that have a rule in `rules`. `translation` applies those rules, and gives a list of
statements. `simplification` drops and joins statements, and `loops` turns repeated layers into loops. `classes` gives
the statements their names, `sharing` lets ranks share a text, and `wrapping` breaks its long lines.
"""

from graphsdk.formats.torch.writer.modules import ModuleSource, write_module
from graphsdk.formats.torch.writer.preparation import has_torch_form
from graphsdk.formats.torch.writer.sharing import RUNTIME_PACKAGE, shared_sources
from graphsdk.formats.torch.writer.wrapping import LINE_LENGTH

__all__ = [
    "LINE_LENGTH",
    "RUNTIME_PACKAGE",
    "ModuleSource",
    "has_torch_form",
    "shared_sources",
    "write_module",
]
