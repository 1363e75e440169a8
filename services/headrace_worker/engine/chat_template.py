"""Reads the file of --chat-template, and tries the template before any client's prompt meets it."""

from pathlib import Path

import jinja2
import tokenizers
from msgspec.structs import replace

from headrace.messages import Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import LoadError, one_line

MAX_TEMPLATE_BYTES = 1 << 20
_QUESTION = "Is this the trial message?"


def with_template(vocabulary: Vocabulary, file: Path | None) -> Vocabulary:
    """Give the vocabulary the file's template in place of its own, if there is a file."""
    return replace(vocabulary, chat_template=read_template(file)) if file else vocabulary


def read_template(file: Path) -> str:
    """Return the file's Jinja template. Raises LoadError unless it can make a prompt of one user message."""
    text = _text_of(file)
    # A template sees nothing of a tokenizer but its special tokens, so the trial need not wait for the model's.
    empty = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    trial = Tokenizer(Vocabulary(tokenizer_json=empty, chat_template=text, special_tokens=special))
    try:
        prompt = trial.render([{"role": "user", "content": _QUESTION}])
    except Exception as error:  # a template can raise anything
        cause = error.__cause__ or error
        if isinstance(cause, jinja2.TemplateSyntaxError):
            raise _bad(file, f"is not Jinja, at line {cause.lineno}: {cause.message}", "correct it") from None
        raise _bad(file, f"fails on one user message ({one_line(cause)})", "correct it") from None
    # Wrapped in JSON, as in tokenizer_config.json, a template still runs, and would put the wrapping in each prompt.
    if text.lstrip().startswith('{"') or '"chat_template":' in text:
        raise _bad(file, "is JSON", "give a file that holds only the template")
    if _QUESTION not in prompt:
        raise _bad(file, "leaves the user's message out of the prompt", "it has to print the content of `messages`")
    return text


def _text_of(file: Path) -> str:
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise _bad(file, f"has more than {MAX_TEMPLATE_BYTES} bytes", "give the path of a Jinja file")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise _bad(file, f"cannot be read: {error.strerror}", "give the path of a Jinja file") from None
    except UnicodeError:
        raise _bad(file, "is not text in UTF-8", "give the path of a Jinja file") from None


def _bad(file: Path, fault: str, remedy: str) -> LoadError:
    return LoadError(f"--chat-template {file!s:.200} {fault}; {remedy}")
