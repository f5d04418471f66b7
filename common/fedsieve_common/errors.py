"""Failures whose message is meant for the user; the command line prints them without a traceback."""


class FedsieveError(Exception):
    """The base of every failure that fedsieve can explain. Its message names the cause."""


class ConfigError(FedsieveError, ValueError):
    """A setting is missing, unknown or out of range."""


class TaskError(FedsieveError):
    """The user's task cannot be loaded or federated. Its `__cause__`, if any, was raised by the user's code."""


class PayloadError(FedsieveError, ValueError):
    """Bytes or frames from a peer are malformed, oversized or not finite."""


class StoreError(FedsieveError):
    """The run folder cannot be read or written."""


class RunError(FedsieveError):
    """The run cannot go on."""
