"""The browser app: a page to try any model on, and for a classifier with its data, a workbench to correct it."""

from .pages import build_app
from .serving import launch
from .workbench import Workbench

__all__ = ["Workbench", "build_app", "launch"]
