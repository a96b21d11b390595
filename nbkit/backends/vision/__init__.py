"""Models that look at one image: transformers, rapidocr, or a function of the user's."""
