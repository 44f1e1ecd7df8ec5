"""Running the ranks of a torch.distributed program under a recorder, to check it and to get its graphs.

This package is the launcher's side, which stands in for the network. The ranks' side is `formats/torch/distributed`.
"""

from graphsdk.capturing.functions import Capture, capture
from graphsdk.capturing.scripts import check_script

__all__ = ["Capture", "capture", "check_script"]
