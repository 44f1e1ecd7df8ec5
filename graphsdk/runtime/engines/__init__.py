"""Computing one rank's graphs: compiling them, planning their runs, and the kernels."""
