"""A generation inside an engine: a group with a sequence for each choice.

A sequence holds all that it has generated, so a core may drop its own state at any time and start again from that.
"""

from collections.abc import Callable, Iterable

from headrace.messages import Card, Chunk, Finish, Logprob
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.detokenizer import Detokenizer, Stops
from headrace_worker.engine.interface import EngineError, Generation, Inbox
from headrace_worker.engine.paged.lookup import Lookup
from headrace_worker.engine.paged.state import SequenceState
from headrace_worker.engine.sampling.draw import Draw
from headrace_worker.engine.sampling.grammar import Grammar
from headrace_worker.engine.sampling.sampler import Sampler


class SequenceGroup:
    """The sequences of one generation, with what they share: the prompt's logprobs, the inbox and any error."""

    def __init__(
        self,
        generation: Generation,
        inbox: Inbox,
        card: Card,
        tokenizer: Tokenizer,
        grammar: Grammar | None,
        urgent: Callable[["SequenceGroup"], None],
    ) -> None:
        """`urgent` is called when the group has something that must not wait for the next flush."""
        _check(generation, card)
        self.generation, self.inbox, self.urgent = generation, inbox, urgent
        self.error: EngineError | None = None
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        so_far = generation.choices
        self.sequences = [Sequence(self, *choice, card, tokenizer, grammar) for choice in so_far.items()]
        self.unfinished = len(self.sequences)
        self._scores_prompt = generation.sampling.prompt_logprobs and 0 in so_far and not so_far[0]

    @property
    def live(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if not sequence.finished]

    @property
    def generated(self) -> int:
        return sum(sequence.generated for sequence in self.sequences)

    @property
    def unscored(self) -> int | None:
        """The first position of the prompt whose logits are still needed for `prompt_logprobs`."""
        done = len(self.prompt_logprobs)
        return done if self._scores_prompt and done < len(self.generation.prompt) - 1 else None

    def scoring(self, position: int) -> Draw:
        """The draw that gives the logprob of the prompt's token after `position`."""
        return Draw(logprobs=self.generation.sampling.logprobs or 0, forced=self.generation.prompt[position + 1])

    def end(self, error: EngineError | None = None) -> None:
        """Abort the sequences that are left, or fail them."""
        self.error, self.unfinished = self.error or error, 0
        for sequence in self.sequences:
            sequence.finished = True
        self.urgent(self)

    def take_chunks(self) -> list[Chunk]:
        return [sequence.take_chunk() for sequence in self.sequences if sequence.has_news]


class Sequence(SequenceState):
    """One choice: its tokens and pages, its sampler, and the text that it has yet to send."""

    __slots__ = (
        *("group", "choice", "prompt_length", "generated", "limit", "finished", "row", "forks", "lookup", "sampler"),
        *("has_news", "_texts", "_logprobs", "_sent", "_finish", "_ends", "_unspoken", "_min_tokens", "_detokenizer"),
        "_has_stops",
    )

    def __init__(
        self,
        group: SequenceGroup,
        choice: int,
        so_far: Iterable[int],
        card: Card,
        tokenizer: Tokenizer,
        grammar: Grammar | None,
    ) -> None:
        generation, sampling = group.generation, group.generation.sampling
        super().__init__([*generation.prompt, *so_far], generation.priority, generation.salt)
        self.group, self.choice = group, choice
        self.prompt_length = len(generation.prompt)
        self.generated = len(self.tokens) - self.prompt_length  # a pending token does not count
        length = len(sampling.forced[choice]) if sampling.forced else sampling.max_tokens
        self.limit = min(length, card.context - self.prompt_length)
        self.finished = False
        self.row: int | None = None  # in the runner's tables, while the scheduler has it
        self.forks: list[Sequence] = []  # the choices that start from its pages once it has computed the prompt
        self.lookup: Lookup | None = None  # only if it speculates
        self.has_news = False  # for its next chunk
        self._sent = self.generated
        self._texts: list[str] = []  # of the tokens after those that were sent, as far as they are detokenized
        self._logprobs: list[Logprob] = []
        self._finish: Finish | None = None

        # A grammar that is complete allows nothing but the end, so there `ignore_eos` cannot hold.
        eos = frozenset(card.eos_tokens if sampling.grammar or not sampling.ignore_eos else ())
        self._ends = eos.union(sampling.stop_token_ids)
        self._unspoken = eos if sampling.include_stop_str_in_output else self._ends
        self._min_tokens = sampling.min_tokens
        self.sampler = Sampler(sampling, generation.prompt, (generation.call, choice), grammar, self._ends)
        stops = Stops(sampling.stop, sampling.include_stop_str_in_output)
        self._has_stops = bool(sampling.stop)
        self._detokenizer = Detokenizer(tokenizer, generation.prompt, stops, sampling.keep_special)
        for position, token in enumerate(self.tokens[self.prompt_length :]):
            self._detokenizer.add([token], position >= self._min_tokens)

    def next_draw(self) -> Draw | None:
        """How to choose the next token. None if a constraint cannot be met, which fails this group alone."""
        try:
            return self.sampler.next_draw(self.tokens, self.generated)
        except EngineError as error:
            self.group.end(error)
            return None

    def append(self, token: int, logprob: Logprob | None) -> None:
        """Take the next token, in the place of a pending one, and finish if it ends the choice."""
        if self.pending:
            self.pending = False
            self.tokens.pop()
        self.has_news = True
        if self.generated >= self.limit:  # no token was asked for, as when only the prompt is scored
            self._texts.append("")
            return self._end("length")
        self.tokens.append(token)
        self.generated = generated = self.generated + 1
        if logprob:
            self._logprobs.append(logprob)
        if self._has_stops:  # other text is not needed before its chunk, and costs less in bulk
            self._detokenize()
        if token in self._ends or (self._has_stops and self._detokenizer.stops.stopped):
            self._end("stop")
        elif generated >= self.limit:
            self._end("length")
        elif generated == 1:
            self.group.urgent(self.group)

    def take_chunk(self) -> Chunk:
        self._detokenize()
        tokens = self.tokens[self.prompt_length + self._sent : self.prompt_length + self.generated]
        chunk = Chunk(
            choice=self.choice, tokens=tokens, texts=self._texts, logprobs=self._logprobs, finish=self._finish
        )
        if self._finish:
            chunk.stop_string = self._detokenizer.stops.stopped
        if not self._sent:
            chunk.cached_tokens = self.group.cached_tokens
            chunk.prompt_logprobs = [] if self.choice else self.group.prompt_logprobs
        self._sent, self._texts, self._logprobs, self.has_news = self.generated, [], [], False
        return chunk

    def _detokenize(self) -> None:
        tokens = self.tokens[self.prompt_length + self._sent + len(self._texts) : self.prompt_length + self.generated]
        unspoken = bool(tokens) and tokens[-1] in self._unspoken  # an end token, whose text is left out
        self._texts += self._detokenizer.add(tokens[: len(tokens) - unspoken], self.generated > self._min_tokens)
        self._texts += [""] * unspoken

    def _end(self, finish: Finish) -> None:
        self._detokenize()
        self._texts[-1] += self._detokenizer.stops.flush()
        self._finish, self.finished = finish, True
        if self.sampler.matcher:
            self.sampler.matcher.release()
        self.group.unfinished -= 1
        self.group.urgent(self.group)


def _check(generation: Generation, card: Card) -> None:
    prompt, sampling = generation.prompt, generation.sampling
    if not prompt:
        raise EngineError("the prompt has no tokens")
    if len(prompt) + min(sampling.max_tokens, 1) > card.context:
        raise EngineError(f"the prompt has {len(prompt)} tokens, and the maximum context length is {card.context}")
    for tokens in filter(
        None, (prompt, sampling.logit_bias, sampling.allowed, sampling.stop_token_ids, *sampling.forced)
    ):
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < card.vocab_size:
                raise EngineError(f"token {token} is outside the model's vocabulary of {card.vocab_size}")
