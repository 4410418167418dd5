"""What `sparsewire doctor` does: make the connections that a job would make, say what stops them, and time them."""
