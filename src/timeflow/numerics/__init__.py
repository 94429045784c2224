"""What all subjects compute with: arrays, threads, kernels and hashes of rows."""
