"""Run each from the checkout, as `python -m examples.<name>`."""
