import sys

from streamcopy._cli import main

sys.exit(main())
