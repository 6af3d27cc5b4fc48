from quantkeep.cli.main import main

raise SystemExit(main())
