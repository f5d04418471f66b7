"""What the fork server loads before it forks, so that its children share it. Nothing else imports this module."""

import gc

try:
    import fedsieve.attacks.staging
    import fedsieve.launch.local_workers
    import fedsieve.simulation.local_engine  # noqa: F401
    from fedsieve_common.codecs.interface import warm_up
    from fedsieve_common.config.schema import Compression

    warm_up(Compression())
except KeyboardInterrupt:
    raise SystemExit from None

# The children's collectors would otherwise touch, and so copy, every shared page.
gc.freeze()
