"""`python -m kernfold`."""

from kernfold.cli import main

raise SystemExit(main())
