import sys

from graphsdk.cli import main

sys.exit(main())
