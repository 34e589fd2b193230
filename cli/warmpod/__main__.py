from warmpod.cli import main

main()
