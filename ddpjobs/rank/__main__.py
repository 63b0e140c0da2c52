from ddpjobs.rank.entry import main

main()
