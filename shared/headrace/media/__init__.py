"""Pictures, video and sound: receiving, checking, decoding and storing them. Only the decoders need the media extra."""

from typing import Literal

HEARING_RATE = 16_000  # samples a second in a stored recording, which is mono 16-bit PCM with no header
SPEAKING_RATE = 24_000  # the same for speech; clients that ask for pcm assume it, because OpenAI uses it

SpeechFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


class BadMedia(Exception):
    """The file cannot be used. The message is for the client, and follows the name of the field."""

    def __init__(self, message: str, code: str = "invalid_media") -> None:
        super().__init__(message)
        self.code = code


class TooLarge(BadMedia):
    def __init__(self, found: str, limit: str, flag: str) -> None:
        super().__init__(f"{found}, and the limit is {limit} ({flag})", "media_too_large")
