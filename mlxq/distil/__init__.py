"""Training a quantized model, the student, against its source."""
