from tarry.cli.main import main

raise SystemExit(main())
