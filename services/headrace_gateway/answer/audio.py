"""A settled transcription or speech as the reply that OpenAI's audio routes give."""

import base64
import html
import math

from starlette.responses import PlainTextResponse, Response

from headrace.messages import Choice
from headrace_gateway.openapi import Json
from headrace_gateway.wire import json_response

_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}  # any other goes by its own name


def audio_reply(form: str, choice: Choice, headers: dict[str, str]) -> Response:
    details = choice.details
    if form == "speech":
        audio = details["audio"]
        headers = headers | {"X-Sample-Rate": str(audio["sample_rate"]), "X-Channels": str(audio["channels"])}
        kind = _TYPES.get(audio["format"], f"audio/{audio['format']}")
        return Response(base64.b64decode(audio["data"]), 200, headers, kind)
    if form == "text":
        return PlainTextResponse(f"{choice.text}\n", 200, headers)
    if form == "srt":
        cues = (f"{it['id'] + 1}\n{_span(it, ',')}\n{_line(it)}\n\n" for it in details["segments"])
        return PlainTextResponse("".join(cues), 200, headers)
    if form == "vtt":
        cues = (f"{_span(it, '.')}\n{html.escape(_line(it), quote=False)}\n\n" for it in details["segments"])
        return Response("WEBVTT\n\n" + "".join(cues), 200, headers, "text/vtt")
    plain = {"text": choice.text, "usage": {"type": "duration", "seconds": math.ceil(details["duration"])}}
    return json_response(plain if form == "json" else {"task": "transcribe"} | details | plain, headers=headers)


def _line(segment: Json) -> str:
    return " ".join(segment["text"].replace("-->", "->").split())  # an arrow or an empty line would end the cue


def _span(segment: Json, point: str) -> str:
    times = (round(1000 * segment[end]) for end in ("start", "end"))
    return " --> ".join(
        f"{t // 3600_000:02}:{t // 60_000 % 60:02}:{t // 1000 % 60:02}{point}{t % 1000:03}" for t in times
    )
