"""`python -m sparsewire`, which is also how `torchrun -m sparsewire` starts the command."""

from sparsewire.cli import main

if __name__ == "__main__":
    main()
