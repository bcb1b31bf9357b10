from fal_flower.cli.main import main

main()
