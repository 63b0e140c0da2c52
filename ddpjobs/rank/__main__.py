from ddpjobs.rank.main import main

main()
