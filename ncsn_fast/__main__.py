from ncsn_fast.cli.main import main

main()
