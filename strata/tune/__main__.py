from strata.tune.cli import main

main()
