from evoke_dist.cli.main import main

main()
