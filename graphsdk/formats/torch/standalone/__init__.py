"""What an exported model needs at run time. It depends only on torch, numpy and safetensors.

`rank` loads one rank of the model, and `launch` joins the other ranks. `collectives` is all of the communication. The
other modules read and write files, or hold the operators that are more than one call in torch.
"""
