from sr_moo.cli import main

main()
