from strata.loadtest.cli import main

main()
