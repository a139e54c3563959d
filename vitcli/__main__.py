from vitcli.cli.main import main

main()
