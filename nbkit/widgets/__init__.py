"""Widgets. They work while the kernel is idle, so they generate in the background."""
