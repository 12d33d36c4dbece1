from cutlass_backend.cli.main import main

main()
