"""The engines for transcription and speech."""
