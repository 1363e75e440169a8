"""One choice of a generation: the request for what is left of it, and the chunks that the server's events make."""

import hashlib

from headrace.messages import Chunk, Finish, Logprob, Usage
from headrace.tokenizer import THINK, THINK_END
from headrace_worker.engine.detokenizer import Stops
from headrace_worker.engine.interface import UNNAMED, EngineError, Generation
from headrace_worker.engine.remote import stand_in, tools
from headrace_worker.engine.remote.dialects import Json
from headrace_worker.engine.remote.discovery import Upstream
from headrace_worker.engine.remote.server import CHAT, COMPLETIONS, Counts, Event, Failure, Piece

_MOST_STOPS = 4  # OpenAI's limit
_CONTEXT = 4  # tokens; some tokenizers spell a token by what precedes it
_GO_ON = "Finish your last sentence."


class Attempt:
    """One request for the rest of a choice. It continues from the `tokens` and `text` already given out.

    A reply that the server could not continue is held back until it is whole, so that it can simply start again.
    """

    def __init__(self, upstream: Upstream, generation: Generation, choice: int, tokens: list[int], text: str) -> None:
        self._upstream = upstream
        self._generation = generation
        self._sampling = sampling = generation.sampling
        self._choice = choice
        self._before = len(tokens)
        self._made = 0
        self._counts = Counts()
        self._reason: str | None = None
        self._thinking = False
        self._held: list[Chunk] = []
        self._holding = upstream.dialect.constrains(sampling)  # the server would begin its grammar anew
        self._tool_reply: tools.ToolReply | None = None
        self._in_words = upstream.card.stand_in or sampling.conversation is not None

        key = f"{sampling.seed} {generation.call} {choice} {len(tokens)}"
        self.body: Json = upstream.dialect.fields(sampling, generation.salt) | {
            "model": upstream.model,
            "max_tokens": sampling.max_tokens - len(tokens),
            "seed": int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest()) >> 1,
        }
        self.route, said = COMPLETIONS, text
        if self._in_words:
            self._ask_in_words(text)
        else:
            said = self._ask_in_tokens(tokens, text)
        if self._holding and tokens:
            raise EngineError("the upstream server cannot continue the answer that was begun; send the prompt again")
        self._stops = Stops(sampling.stop)
        self._given = len(text)  # characters that the stop strings' filter has yet to release a second time
        self._unsent = ""
        self._add_text(said)
        self.over = bool(self._stops.stopped) or self.body["max_tokens"] <= 0

    def read(self, event: Event) -> list[Chunk]:
        self._counts = event.usage or self._counts
        for piece in event.choices or ():
            self._held += self._chunks(piece)
        # What may be the reply's last token goes out with its finish, or a second attempt would run on past it.
        if self._holding or self._reason or self.over or not (self._held and self._held[-1].text):
            return []
        chunks, self._held = self._held, []
        return chunks

    def end(self) -> list[Chunk]:
        """Make the last chunks, once the stream has ended or the reply is `over`."""
        finish: Finish
        if self._stops.stopped or (self._reason in ("stop", "tool_calls") and not self.over):
            finish = "stop"
        elif self.over or self._reason == "length":
            finish = "length"
        elif self._reason in (None, "abort", "error"):
            raise Failure("the upstream server's reply broke off")
        else:
            raise EngineError(f"the upstream server ended the reply with {self._reason!r:.40}")
        if self._tool_reply:
            whole = self._chunk(UNNAMED, self._tool_reply.text(self._stops, cut_short=finish == "length"))
            whole.finish, whole.usage = "stop" if self._stops.stopped else finish, self._usage()
            whole.stop_string = self._stops.stopped
            return [whole]
        rest = self._unsent + self._stops.flush()[self._given :]
        if self._sampling.logprobs is not None and rest and not self._before + self._made:
            raise EngineError("the upstream server sent no logprobs")
        chunks = self._held or [Chunk(choice=self._choice, texts=[""])]
        if self._holding and self._sampling.logprobs is None:  # as one token, no journal can hold a part of it
            chunks = [self._chunk(UNNAMED, "".join(chunk.text for chunk in chunks))]
        chunks[-1].texts[-1] += rest
        if self._sampling.choices and finish == "stop" and not self._stops.stopped:
            answer = "".join(chunk.text for chunk in chunks).rpartition(THINK_END)[2]
            if answer.strip() not in map(str.strip, self._sampling.choices):
                raise EngineError("the upstream server ignored the choices; its vLLM may predate structured_outputs")
        chunks[-1].finish, chunks[-1].stop_string, chunks[-1].usage = finish, self._stops.stopped, self._usage()
        return chunks

    def _ask_in_tokens(self, tokens: list[int], text: str) -> str:
        """Put the prompt in the body as token ids, followed by the answer so far.

        Returns what those last tokens spell, which may run past `text` into a possible stop string.
        """
        dialect, tokenizer, prompt = self._upstream.dialect, self._upstream.tokenizer, list(self._generation.prompt)
        spelled = "\ufffd"
        if UNNAMED not in tokens:
            keep, context = self._sampling.keep_special, prompt[-_CONTEXT:]
            start = len(tokenizer.decode(context, keep_special=keep))
            spelled = tokenizer.decode(context + tokens, keep_special=keep)[start:]
        if not spelled.startswith(text) or "\ufffd" in spelled[len(text) :]:
            # Behind a line end, so that the tokenizer adds no space of its own.
            lead, tokens = (tokenizer.encode(it, add_special=False) for it in ("\n", "\n" + text))
            tokens = tokens[len(lead) :] if tokens[: len(lead)] == lead else tokenizer.encode(text, add_special=False)
            spelled = text
        self.body |= dialect.with_ids | (dialect.with_special if self._sampling.keep_special else {})
        self.body["prompt"] = prompt + tokens
        self.body["max_tokens"] = min(self.body["max_tokens"], self._upstream.card.context - len(self.body["prompt"]))
        return spelled

    def _ask_in_words(self, text: str) -> None:
        if self._sampling.stop:  # a server that stops by itself reports its usage, and one that is cut off cannot
            self.body["stop"] = self._sampling.stop[:_MOST_STOPS]
        conversation, begun = self._sampling.conversation, ""
        if conversation is None:
            conversation, begun = stand_in.read(self._upstream.tokenizer.decode(self._generation.prompt))
            if conversation and not self._upstream.dialect.continues_chat:
                conversation.pop("chat_template_kwargs", None)
        else:
            if conversation.get("continue_final_message"):
                *earlier, last = conversation["messages"]
                conversation, begun = conversation | {"messages": earlier}, last["content"]
            conversation = self._with_tools(conversation)
        begun += text
        if conversation is None:
            self.body["prompt"] = begun
            return
        self.route, messages = CHAT, list(conversation["messages"])
        self.body |= conversation | {"messages": messages}
        if begun:
            messages.append({"role": "assistant", "content": begun})
        if self._upstream.dialect.continues_chat:
            continuing: Json = {"continue_final_message": True, "add_generation_prompt": False}
            self.body |= continuing if begun else {}
        else:
            self._holding = True
            messages += [{"role": "user", "content": _GO_ON}] if begun else []

    def _with_tools(self, conversation: Json) -> Json:
        """Prepare for a reply that may call tools, and return the conversation as this server needs it."""
        shown, with_schema = self._upstream.shows_tools, self._upstream.dialect.constraints.get("json_schema")
        if "tools" in conversation:
            self._tool_reply, self._holding = tools.ToolReply(conversation, described=not shown), True
            self.body.pop("stop", None)  # it could cut a call short
            if not shown:
                if with_schema is None:  # the job was accepted under another worker's card
                    raise EngineError("the remote engine does not support tools with this server")
                self.body |= with_schema(tools.reply_schema(conversation))
        has_calls = any("tool_calls" in it or it["role"] == "tool" for it in conversation["messages"])
        return tools.described(conversation) if not shown and (self._tool_reply or has_calls) else conversation

    def _chunks(self, piece: Piece) -> list[Chunk]:
        self._reason = piece.finish_reason or self._reason
        if self._tool_reply:
            self._tool_reply.add(piece)
            self._made += bool(piece.content or piece.thought)
            return []
        text = self._text(piece)
        if self._sampling.logprobs is not None:
            try:
                chunks = [self._chunk(it.token, "", it) for it in piece.scores(self._sampling.logprobs)]
            except ValueError:
                raise EngineError("the upstream server's logprobs do not name their tokens") from None
        else:
            named = None if self._in_words else piece.token_ids
            chunks = [self._chunk(token, "") for token in named or [UNNAMED] * bool(text)]
        if chunks and self._before + self._made >= self._sampling.max_tokens:
            self.over = True
            return []
        self._add_text(text)
        if chunks:
            chunks[-1].texts[-1], self._unsent = self._unsent, ""
        self._made += len(chunks)
        self.over = bool(self._stops.stopped)
        return chunks

    def _chunk(self, token: int, text: str, *logprobs: Logprob) -> Chunk:
        return Chunk(choice=self._choice, tokens=[token], texts=[text], logprobs=list(logprobs))

    def _text(self, piece: Piece) -> str:
        """Return a piece's text. Thinking that the server has set apart goes back between its tags, for the gateway."""
        text = ""
        if piece.thought and self._sampling.keep_special and not self._before:
            if not self._made:  # servers cannot continue a message that has thinking
                text, self._thinking, self._holding = THINK, True, True
            text += piece.thought if self._thinking else ""
        if piece.content and self._thinking:
            text, self._thinking = text + THINK_END, False
        return text + piece.content

    def _add_text(self, text: str) -> None:
        released = self._stops.release(text) if self._stops.strings else text
        self._unsent += released[self._given :]
        self._given = max(self._given - len(released), 0)

    def _usage(self) -> Usage:
        counts, card = self._counts, self._upstream.card
        prompt = card.count(self._generation.prompt)
        if self._in_words and counts.prompt_tokens:
            prompt = max(counts.prompt_tokens - self._before, 1)
        cached = (counts.prompt_tokens_details.cached_tokens or 0) if counts.prompt_tokens_details else 0
        return Usage(prompt, self._before + max(counts.completion_tokens or 0, self._made), min(cached, prompt))
