"""The HTTP service and its page, over an export. Nothing here imports torch."""
