from art_train.cli import main

raise SystemExit(main())
