"""Container images: resolved once, named by content, and changed only by adding layers."""
