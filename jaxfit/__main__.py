from jaxfit.cli import main

raise SystemExit(main())
