"""Finds out at load whether a network can be stepped, and serves by `generate()` what cannot."""

import contextlib
import math
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList

from .._current import switched_on
from .._errors import RequestError
from .._log import log
from .._networks.comparing import is_close
from .._networks.copies import trial
from .._networks.packed_network import Method
from .._networks.packing import UnsupportedError
from .._networks.samples import find_sample
from .._networks.self_check import trial_ids
from .._networks.unpadded import method_of
from .._networks.watching import Watcher
from .attention import Run
from .blocks import BLOCK
from .network import SteppedNetwork
from .prompts import Job, JobMaker
from .rows import Row
from .settings import Settings

_TRIAL_LENGTHS, _TRIAL_TOKENS = (19, 5), 4
# With any of these in its generation config, a network needs more than one forward pass a token.
_SEARCHES = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "token_healing")


class Generation:
    """
    Attributes:
        network: None if every row is served by `generate()`.
    """

    def __init__(self, net: Any, processor: Any) -> None:
        self._net, self.jobs = net, JobMaker(net, processor)
        self._name = f"tb.Generator: {type(net).__name__}"
        self._longest_stepped, self._source_length = self.jobs.context, 0
        self._pads_prompts = False
        self._has_said = False
        self.network: SteppedNetwork | None = None
        self.block_bytes = 1
        with trial(net), switched_on("plain"):
            problem = self._find_network()
        if self.network:
            size = math.prod(self.network.token_shape) * self.network.dtype.itemsize
            self.block_bytes = BLOCK * size
            log.info(f"{self._name} takes steps, with {size} bytes of cache for each token")
            self.batch_key(self.jobs.job([0], None, Settings()))  # It says if the defaults cannot.
        else:
            log.warning(f"{self._name} is served by generate() on fixed batches, because {problem}")

    def new_row(self, job: Job) -> Row:
        return Row(job, self._net, self.jobs.tokenizer)

    def bytes_for(self, job: Job) -> int:
        """The cache for all of the job's tokens, and for its encoder's output."""
        if self.batch_key(job):
            return 0
        source = 0 if job.source is None else self._source_length or job.input_tokens
        lengths = (len(job.prompt) + job.max_tokens, source)
        return self.block_bytes * sum(math.ceil(each / BLOCK) for each in lengths)

    def fitted(self, job: Job, most_bytes: int) -> Job:
        if (size := self.bytes_for(job)) > most_bytes:
            raise RequestError(
                f"a prompt of {job.input_tokens} tokens and max_tokens={job.max_tokens} need "
                f"{size} bytes of cache, expected at most max_state_bytes={most_bytes}"
            )
        return job

    def batch_key(self, job: Job) -> tuple[Any, ...] | None:
        """None for a job that takes steps. Otherwise, jobs with one key share a `generate()`."""
        config, length = job.config, len(job.prompt) + job.max_tokens
        reason, is_guided = "", config.guidance_scale not in (None, 1)
        if (config.num_beams or 1) > 1:
            reason = "beam search"
        elif is_guided or any(getattr(config, name, None) for name in _SEARCHES):
            reason = "the search in its generation config"
        elif length > self._longest_stepped:
            reason = f"a row of over {self._longest_stepped} tokens, which would rescale the others"
        if self.network and not reason:
            return None
        if self.network and not self._has_said:
            self._has_said = True
            log.warning(f"{self._name} is served by generate() on fixed batches for {reason}")
        # Sampling draws for a whole batch at once, and these processors would read its padding.
        is_alone = config.do_sample or length > self._longest_stepped
        if job.source is None:
            readers = (config.no_repeat_ngram_size, config.min_length)
            reads_padding = any(readers) or config.repetition_penalty not in (None, 1)
        else:
            reads_padding = job.source.is_floating_point()  # Sound and images have no mask.
        reads_padding |= bool(config.encoder_no_repeat_ngram_size)
        reads_padding |= config.encoder_repetition_penalty not in (None, 1)
        # A decoder that cannot be stepped may count its padding as positions, once there are many.
        reads_padding |= not self.network and job.source is None and length > Method.checked_tokens
        may_pad = self._pads_prompts and not reads_padding
        shape = () if may_pad else (job.input_tokens, getattr(job.source, "shape", ()))
        return (job,) if is_alone else (job.settings, job.max_tokens, shape)

    def generate(self, rows: list[Row]) -> None:
        found = self._generated([row.job for row in rows]) if rows else []
        for row, tokens in zip(rows, found, strict=True):
            row.pending = row.progress_by(tokens, 0)
            if not row.pending.finish_reason:
                row.finished(row.pending, "stop")

    def _generated(self, jobs: list[Job]) -> list[list[int]]:
        """The new tokens of jobs that have one key."""
        job, net, settings = jobs[0], self._net, jobs[0].settings
        arguments = settings.for_generate()
        arguments |= {"max_new_tokens": job.max_tokens, "stop_strings": None}
        sources = [
            torch.tensor(each.prompt) if each.source is None else each.source[0] for each in jobs
        ]
        if sources[0].is_floating_point():
            inputs = torch.stack(sources).to(net.device, net.dtype)
            arguments |= {k: v for k in ("language", "task") if (v := getattr(settings, k))}
        else:
            side = "left" if job.source is None else "right"
            inputs, arguments["attention_mask"] = (
                pad_sequence(each, True, padding_side=side).to(net.device)
                for each in (sources, list(map(torch.ones_like, sources)))
            )
        skipped = inputs.shape[1] if job.source is None else len(job.prompt)
        if settings.ignore_eos or settings.stop_token_ids or job.source is None:
            arguments["eos_token_id"] = sorted(job.stop_ids) or None
            arguments["pad_token_id"] = min(job.stop_ids, default=0)
        if penalties := settings.penalties(skipped):
            arguments["logits_processor"] = LogitsProcessorList(penalties)
        with torch.random.fork_rng([net.device] if net.device.type == "cuda" else []):
            torch.seed() if settings.seed is None else torch.manual_seed(settings.seed)
            found = net.generate(
                inputs, **arguments, num_return_sequences=1, return_dict_in_generate=True
            )
        return list(found.sequences[:, skipped:].tolist())

    def _find_network(self) -> str:
        """Sets `network` if a way of stepping gives the right logits, or else says why not."""
        net, jobs, problem = self._net, self.jobs, ""
        try:
            examples = self._trial_jobs()
            alone = [self._generated([each])[0] for each in examples]
            with contextlib.suppress(Exception):
                together = self._generated(examples)
                self._pads_prompts = all(
                    a == b[: len(a)] for a, b in zip(alone, together, strict=True)
                )
            if not jobs.has_encoder and isinstance(method := method_of(net), Method):
                self._longest_stepped = min(method.shared_length, jobs.context)
        except Exception as error:
            return f"a trial raised {type(error).__name__}: {error}"
        for gathers in (False, True) if jobs.has_encoder else (False,):
            try:
                network = SteppedNetwork(net, examples[0].source, jobs.context, gathers)
                self._compare(network, examples, alone)
            except UnsupportedError as error:
                problem = problem or str(error)
            except Exception as error:
                problem = problem or f"a trial step raised {type(error).__name__}: {error}"
            else:
                self.network = network
                break
        return problem

    def _trial_jobs(self) -> list[Job]:
        net, jobs = self._net, self.jobs
        language = "en" if getattr(jobs.config, "lang_to_id", None) else None
        settings = Settings(_TRIAL_TOKENS, temperature=0, num_beams=1, language=language)
        start = jobs.decoder_prompt(settings)
        if net.main_input_name != "input_ids":
            found = find_sample(net)
            if not found:
                raise UnsupportedError("no input for its encoder can be made up")
            source = found[0].kwargs[net.main_input_name].cpu()
            return [jobs.job(start, each, settings) for each in (source, source.flip(-1) / 2)]
        ids = [trial_ids(net, (1, length), length).cpu() for length in _TRIAL_LENGTHS]
        if jobs.has_encoder:
            return [jobs.job(start, each, settings) for each in ids]
        return [jobs.job(each[0].tolist(), None, settings) for each in ids]

    def _compare(
        self, network: SteppedNetwork, jobs: list[Job], generated: list[list[int]]
    ) -> None:
        """Feeds two rows what `generate()` gave them, with the second joining a step late."""
        net = self._net
        texts = [job.prompt + new for job, new in zip(jobs, generated, strict=True)]
        keys = [network.source_keys(job.source) for job in jobs if job.source is not None]
        lengths = [each.shape[2] for each in keys] or [0, 0]
        self._source_length = lengths[0] if net.main_input_name != "input_ids" else 0
        each = -(-max(*lengths, *map(len, texts)) // BLOCK)
        blocks = torch.arange(4 * each).view(each, 4).T.tolist()  # No two of a row are neighbours.
        layers, pair, *head = network.token_shape
        shape = (layers, pair, 4 * each * BLOCK, *head)
        pool = torch.full(shape, math.nan, dtype=network.dtype, device=net.device)
        expected = []
        for row, (job, text) in enumerate(zip(jobs, texts, strict=True)):
            ids = torch.tensor([text], device=net.device)
            if job.source is None:
                expected.append(net(ids).logits[0].float())
            else:
                network.write(pool, blocks[2 + row], keys[row])
                dtype = net.dtype if job.source.is_floating_point() else None
                source = job.source.to(net.device, dtype)
                expected.append(net(source, decoder_input_ids=ids).logits[0].float())
        computed = [0, 0]
        while rows := [n for n in (0, 1) if computed[n] < len(texts[n]) and (computed[0] or not n)]:
            runs = []
            for n in rows:
                first = computed[n]
                computed[n] += 1 if network.gathers else max((len(jobs[n].prompt) - first) // 2, 1)
                tokens = texts[n][first : computed[n]]
                runs.append(Run(tokens, first, blocks[n], blocks[2 + n], lengths[n]))
            # A layer that numbers its tokens by itself would take each of them for the first.
            with contextlib.nullcontext() if keys else Watcher(1):
                logits = network.step(pool, runs, [True] * len(runs))
            for n, found in zip(rows, logits, strict=True):
                if not is_close(found, expected[n][computed[n] - 1], net.dtype):
                    raise UnsupportedError("its logits differ when it is stepped")
