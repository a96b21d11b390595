"""Opening images, audio and video."""
