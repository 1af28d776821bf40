from eadnet.cli import main

main()
