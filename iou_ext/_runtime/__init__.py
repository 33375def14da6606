"""What all operators share: dispatch, validation and the compiled module."""
