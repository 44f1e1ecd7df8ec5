"""`python -m graphsdk`, which is the same as the `graphsdk` command."""

import sys

from graphsdk.cli import main

sys.exit(main())
