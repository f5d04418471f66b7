"""What operators see of a live coordinator."""
