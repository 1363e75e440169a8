"""Makes the jobs of a request, with everything that decides their answers frozen in."""

import re
from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from headrace.catalog import TASKS
from headrace.lanes import Lane
from headrace.messages import Job, Media, Outline, Sampling
from headrace.protocols.openai.bodies import ChatBody, CompletionBody, Json, Message
from headrace.requests.conversation import render
from headrace.requests.errors import ApiError, invalid, unsupported
from headrace.requests.grammar import format_of, grammar_of
from headrace.requests.limits import Limits
from headrace.requests.media import Inserts, placed
from headrace.requests.models import ServedModel
from headrace.requests.prompts import PLAIN_TASKS, Prompt
from headrace.requests.sampling import by_engine, derived_seed, fitted, need_tokenizer, sampling_of
from headrace.requests.shape import Echo, Shape
from headrace.requests.tools import calling_of
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings

_COMPLETION_TOKENS = 16  # OpenAI's default
_GROWTH = 8  # n and a shared grammar repeat parts of a body; its jobs may be so many times the largest one


class Jobs:
    """Collects a request's jobs in the order of their choices, and what its answer's shape needs."""

    def __init__(
        self, body: CompletionBody | ChatBody, tenant: str, settings: GatewaySettings, model: ServedModel | None
    ):
        self.jobs: list[tuple[Lane, Job]] = []
        self.outlines: list[Outline] = []
        self.shape = Shape(
            chat=isinstance(body, ChatBody),
            model=model.card.model if model else body.model or "auto",
            fingerprint=model.card.fingerprint if model else "",
            usage=bool(body.stream_options and body.stream_options.include_usage),
        )
        self._body = body
        self._tenant = tenant
        self._settings = settings
        self._model = model
        self._lanes: dict[str, Lane] = {}
        self._choices = 0
        self._size = 0

    def add_chat(self, body: ChatBody, inserts: Inserts, gaps: Sequence[str] = ()) -> None:
        """`gaps` stand in the text for transcripts, which the worker fills in."""
        if body.task not in (None, "chat"):
            raise invalid("task", f"chat is never routed, so its task cannot be {body.task}; use /v1/completions")
        if (body.n or 1) > self._settings.max_choices:
            raise invalid("n", f"n is {body.n}, and the limit is {self._settings.max_choices}")
        assert self._model
        card, tokenizer = self._model.card, self._model.tokenizer
        limits, calling = Limits(self._settings, card, body), calling_of(body, tokenizer)
        for name in ("chat_template_kwargs", "reasoning_effort"):
            if getattr(body, name):
                need_tokenizer(card, name)
        tools = body.tools if calling else None
        prompt = render(tokenizer, body.messages, tools, body.chat_template_kwargs, body.reasoning_effort, inserts)
        limits.refuse_vast(0, prompt.text, tokenizer)
        tokens = tokenizer.encode(re.sub("|".join(gaps), "", prompt.text) if gaps else prompt.text, add_special=False)
        sampling = replace(
            sampling_of(body, card),
            max_tokens=limits.new_tokens(0, tokens, None),
            grammar=grammar_of(body, tokenizer, calling, prompt.thinking),
            keep_special=bool(calling) or prompt.thinking != "never",
        )
        self.shape.thinking = prompt.thinking
        if calling:
            self.shape.calls = "instead" if format_of(body) else "anywhere"
        media = placed([insert for part in inserts.values() for insert in part], tokens)
        options = {"gaps": gaps, "longest": self._settings.max_prompt_tokens or card.context} if gaps else None
        self._add_modelled("chat", prompt.text if gaps else "", tokens, sampling, sampling.n, options, media)

    def add_prompts(self, body: CompletionBody, prompts: list[Prompt]) -> None:
        sampling = Sampling(max_tokens=0)
        if self._model:
            sampling = replace(sampling_of(body, self._model.card), grammar=grammar_of(body, self._model.tokenizer))
        for index, prompt in enumerate(prompts):
            if prompt.task in PLAIN_TASKS:
                self._add_plain(body, index, prompt, sampling)
            elif TASKS[prompt.task].needs_model:
                self._add_instruction(body, index, prompt, sampling)
            else:
                for _ in range(body.n or 1):
                    self._add(prompt.task, Job(first_choice=self._choices, text=str(prompt.content)), 1)

    def _add_plain(self, body: CompletionBody, index: int, prompt: Prompt, sampling: Sampling) -> None:
        assert self._model
        tokenizer, limits = self._model.tokenizer, Limits(self._settings, self._model.card, body)
        if body.add_special_tokens is False:
            need_tokenizer(self._model.card, "add_special_tokens")
        if isinstance(prompt.content, str):
            chat = prompt.task == "chat"
            text = render(tokenizer, [Message("user", prompt.content)]).text if chat else prompt.content
            limits.refuse_vast(index, text, tokenizer)
            tokens = tokenizer.encode(text, add_special=not chat and body.add_special_tokens is not False)
        else:
            need_tokenizer(self._model.card, "prompt", "as token ids ")
            text, tokens = "", prompt.content
        length = limits.new_tokens(index, tokens, None if prompt.task == "chat" else _COMPLETION_TOKENS)
        if body.echo:
            text = text or tokenizer.decode(tokens, keep_special=True)
            self.shape.echoes.append(Echo(text, tokens[0]))
        self._add_modelled(prompt.task, "", tokens, replace(sampling, max_tokens=length), sampling.n)

    def _add_instruction(self, body: CompletionBody, index: int, prompt: Prompt, sampling: Sampling) -> None:
        """A job for each choice. A task with no settings of its own gets the request's."""
        assert self._model
        settings, tokenizer, text = self._settings, self._model.tokenizer, str(prompt.content)
        options: Json = {}
        samples, temperature, length = 1, sampling.temperature, None
        if prompt.task == "mmlu":
            samples, temperature = body.samples or settings.mmlu_samples, settings.mmlu_temperature
            length, options = settings.mmlu_max_tokens, {"method": body.method or settings.mmlu_method}
            if options["method"] == "score" and "allowed" in self._model.card.unsupported:
                raise unsupported("method", f"as score {by_engine(self._model.card)}; use vote")
        elif prompt.task == "infobench":
            temperature, length = settings.infobench_temperature, settings.infobench_max_tokens
            options = {"refine": settings.infobench_refine if body.refine is None else body.refine}
            options["now"] = datetime.now().isoformat(timespec="seconds")  # for the refinement's chat template
        limits = Limits(settings, self._model.card, body)
        limits.refuse_vast(index, text, tokenizer)
        tokens = tokenizer.encode_instruction(text)
        own = replace(
            sampling,
            n=samples,
            max_tokens=limits.new_tokens(index, tokens, length, only_lower=True),
            temperature=temperature if body.temperature is None else body.temperature,
        )
        for choice in range(sampling.n):
            self._add_modelled(prompt.task, text, tokens, replace(own, seed=derived_seed(own.seed, choice)), 1, options)

    def _add_modelled(
        self,
        task: str,
        text: str,
        tokens: list[int],
        sampling: Sampling,
        choices: int,
        options: Json | None = None,
        media: Sequence[Media] = (),
    ) -> None:
        assert self._model
        card, speculate = self._model.card, self._body.speculate
        sampling = fitted(sampling, card, self._body)
        if sampling.logprobs is not None:
            self.shape.tokenizer = card.tokenizer
        job = Job(
            first_choice=self._choices,
            text=text,
            tokens=tokens,
            tokenizer=card.tokenizer,
            sampling=sampling,
            options=options or {},
            media=list(media),
            speculate=task in listed(self._settings.speculate_tasks) if speculate is None else speculate,
        )
        self._add(task, job, choices)

    def _add(self, task: str, job: Job, choices: int) -> None:
        if task not in self._lanes:
            card = self._model.card if self._model and TASKS[task].needs_model else None
            model, revision = (card.model, card.revision) if card else ("", "")
            priority = self._body.priority or "normal"
            self._lanes[task] = Lane(task, TASKS[task].version, model, revision, priority, self._tenant)
        self.jobs.append((self._lanes[task], job))
        read = self._model.card.count(job.tokens) if self._model else 0
        self.outlines.append(Outline(task, self._choices, choices, read))
        self._choices += choices

        sampling, limit = job.sampling, _GROWTH * self._settings.max_body_bytes
        self._size += len(job.text) + 6 * len(job.tokens) + len(sampling.grammar or str(sampling.json_schema or ""))
        self._size += 12 * len(sampling.logit_bias) + sum(map(len, sampling.stop))
        if self._size > limit:
            message = f"the request makes more than {limit} bytes of jobs; send its prompts in several requests"
            raise ApiError(413, message, code="body_too_large")
