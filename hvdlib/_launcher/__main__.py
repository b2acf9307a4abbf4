import sys

from hvdlib._launcher.cli import main

sys.exit(main())
