import sys

from gpuce.cli import main

sys.exit(main())
