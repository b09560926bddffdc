"""The GPU kernels. They need the `cuda` extra, so import them only where they are used."""
