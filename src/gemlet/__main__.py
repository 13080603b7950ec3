"""`python -m gemlet`."""

from gemlet.cli import main

raise SystemExit(main())
