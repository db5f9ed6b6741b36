import sys

from cake_jit.cli import main

sys.exit(main())
