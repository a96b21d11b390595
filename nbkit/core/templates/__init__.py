"""Chat templates: rendering them safely, and learning how they mark a thought."""
