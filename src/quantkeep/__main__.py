from quantkeep.cli.main import run

raise SystemExit(run())
