from ddpjobs.cli.app import main

main()
