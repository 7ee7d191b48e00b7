from tolva._cli import main

raise SystemExit(main())
