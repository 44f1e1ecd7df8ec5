"""Recording one rank of a torch.distributed program. docs/architecture.md explains the method.

`rank` sets the process up and ends the recording. `recorder` sees each operator. It hands collectives to
`communicator`, which has the launcher answer them, and computations to `tape`, from which `graph` makes a graph.
Only `messages` can be imported without torch.
"""
