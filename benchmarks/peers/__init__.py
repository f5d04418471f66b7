"""What the peers run, in an environment of their own. Nothing here imports fedsieve."""
