"""Times the operators beside their baselines: python -m benchmarks --help."""
