"""The models and data behind `sparsewire train` and `sparsewire predict`."""
