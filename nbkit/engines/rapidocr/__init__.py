"""Reading text in images, with rapidocr."""
