import sys

from voxbook.cli.main import main

sys.exit(main())
