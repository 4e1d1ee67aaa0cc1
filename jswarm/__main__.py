from jswarm.cli.main import main

main()
