from jswarm.app.cli import main

main()
