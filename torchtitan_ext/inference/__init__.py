"""A trained model on one device, and text from it."""
