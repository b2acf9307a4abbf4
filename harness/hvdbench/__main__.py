import sys

from hvdbench._cli import main

sys.exit(main())
