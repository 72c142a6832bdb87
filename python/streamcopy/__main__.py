import sys

from streamcopy._tools.cli import main

sys.exit(main())
