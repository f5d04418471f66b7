"""What the schemes cost in error, accuracy and time."""
