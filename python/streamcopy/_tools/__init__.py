"""The `streamcopy` command, its benchmarks and the tuner."""
