"""Speech recognition with Whisper, through transformers."""
