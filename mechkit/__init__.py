"""Probes, steering and activation patching that say how far the evidence goes.

The public names are those that the API reference shows.
"""

import lazy_loader

# torch takes seconds to import, so each name waits in its module until it is used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
