"""Container images: resolved once, named by content, and changed only by adding layers."""

from paceline.stacks.images.layers import add_layer
from paceline.stacks.images.prepare import ImageLookups, prepare_image
from paceline.stacks.images.root import image_root

__all__ = ["ImageLookups", "add_layer", "image_root", "prepare_image"]
