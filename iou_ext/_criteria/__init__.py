"""Private fused terms of the detection criteria, which the integrations share."""
