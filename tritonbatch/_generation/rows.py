"""One row's progress: its tokens so far, how it chooses the next, and what it has to say."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import LogitsProcessorList

from .blocks import Lease
from .prompts import Job
from .text import TextStream


@dataclass(slots=True)
class Progress:
    """What a step has made for a row. It counts only once the step is committed."""

    tokens: list[int]
    new_tokens: int = 0  # Those of the tokens that are not part of the prompt.
    text: str = ""
    finish_reason: str | None = None


class Row:
    """
    Attributes:
        tokens: The prompt, as far as it is known, and what has been generated.
        computed: How many of them are in the cache.
        pending: It outlives a step that fails later on, so that a retry draws no other token.
    """

    def __init__(self, job: Job, net: Any, tokenizer: Any) -> None:
        self.job, self._net, self._tokenizer = job, net, tokenizer
        # A speech model's first token is a step of its own, which tells the language, or silence.
        listens = -1 in job.prompt or job.settings.no_speech_threshold is not None
        self.tokens = job.prompt[:1] if listens and job.source is not None else list(job.prompt)
        self.computed = self.source_length = self.unsent_tokens = 0
        self.lease, self.source_lease = Lease(), Lease()
        self.unsent_text = job.echo
        self.pending: Progress | None = None
        self._text = TextStream(tokenizer, job.prompt if job.source is None else (), job.settings)
        self._processors: Any = None
        self._random: torch.Generator | None = None

    def choose(self, logits: torch.Tensor, best: int) -> Progress:
        """`best` is the token with the highest of the logits."""
        job, config = self.job, self.job.config
        if len(self.tokens) < len(job.prompt):
            return self._complete_prompt(logits)
        if self._processors is None:
            self._processors = self._make_processors(logits.device)
        if self._processors or config.do_sample:
            ids = torch.tensor([self.tokens], device=logits.device)
            scores = self._processors(ids, logits[None])
            if self._random:
                best = int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))
            else:
                best = int(scores.argmax())
        return self.progress_by([best], len(self.tokens) - len(job.prompt))

    def progress_by(self, tokens: list[int], earlier: int) -> Progress:
        """Takes tokens until one of them ends the row, which has generated `earlier` ones."""
        progress = Progress([])
        for token in tokens:
            progress.tokens.append(token)
            progress.new_tokens += 1
            progress.text += "" if token in self.job.stop_ids else self._text.add(token)
            if token in self.job.stop_ids or self._text.has_stopped:
                return self.finished(progress, "stop")
            if earlier + progress.new_tokens >= self.job.max_tokens:
                return self.finished(progress, "length")
        return progress

    def finished(self, progress: Progress, reason: str) -> Progress:
        progress.text += self._text.finish()
        progress.finish_reason = "stop" if self._text.has_stopped else reason
        return progress

    def text_with(self, progress: Progress) -> str:
        """The text of the row's next response. Some tokenizers tidy the spaces of a whole text."""
        text, job = self.unsent_text + progress.text, self.job
        is_whole = progress.finish_reason and job.source is not None and not job.streams
        if is_whole and self._tokenizer.clean_up_tokenization_spaces:
            return str(self._tokenizer.clean_up_tokenization(text))
        return text

    def _complete_prompt(self, logits: torch.Tensor) -> Progress:
        config, threshold = self.job.config, self.job.settings.no_speech_threshold
        # The token for silence comes just before the one that turns timestamps off.
        silence = logits.softmax(-1)[config.no_timestamps_token_id - 1]
        if threshold is not None and silence > threshold:
            return Progress([], finish_reason="stop")
        rest = self.job.prompt[1:]
        if rest[0] < 0:
            languages = list(config.lang_to_id.values())
            rest[0] = languages[int(logits[languages].argmax())]
        return Progress(rest)

    def _make_processors(self, device: torch.device) -> Any:
        job, config = self.job, self.job.config
        if config.do_sample:
            self._random = torch.Generator(device)
            seed = job.settings.seed
            self._random.manual_seed(self._random.seed() if seed is None else seed)
        self._net._prepare_special_tokens(config, True, device)
        is_text = job.source is not None and not job.source.is_floating_point()
        source = job.source if is_text else torch.tensor([job.prompt])
        assert source is not None
        return self._net._get_logits_processor(
            config,
            len(job.prompt),
            source.to(device),
            logits_processor=LogitsProcessorList(job.settings.penalties(len(job.prompt))),
            device=device,
        )
