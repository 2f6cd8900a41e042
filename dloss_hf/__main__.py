import sys

from dloss_hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
