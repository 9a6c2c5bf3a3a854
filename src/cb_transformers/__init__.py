"""Concept bottleneck models as ordinary Hugging Face models. Importing this package registers its Auto classes."""

import lazy_loader

from . import pretrained  # noqa: F401

__version__ = "0.2.0"

# The public names are in `__init__.pyi`. They load on first use, so that serving a model does not pay for training's.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
