"""Small programs that use the operators. Run each as python -m examples.<name>."""
