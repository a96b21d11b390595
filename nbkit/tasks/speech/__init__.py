"""Transcribing speech, on any engine: options, jobs and timing."""
