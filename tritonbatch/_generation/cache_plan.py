"""Where a network's rows keep their keys and values, and how much memory those take."""

from dataclasses import dataclass

import torch

from .blocks import BLOCK
from .network import SteppedNetwork
from .paged import PagedCache
from .prompts import Job
from .rows import Row


@dataclass
class CachePlan:
    """
    Attributes:
        network: It computes on our paged cache. With None, every row uses the network's own.
        longest_paged: A longer row would rescale the positions of the others, and so goes apart.
        budget: The bytes for all rows together.
        fixed_source_length: The positions that an encoder makes of any sound or image.
    """

    network: SteppedNetwork | None = None
    longest_paged: int = 0
    fixed_source_length: int = 0
    block_size: int = BLOCK
    block_bytes: int = 0
    budget: int = 0
    own_fixed_bytes: int = 0
    own_token_bytes: int = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def is_paged(self, row: Row) -> bool:
        return row.length <= self.longest_paged

    def first_tokens(self, row: Row) -> int:
        """The tokens that the network's own cache takes in at once."""
        return min(max(len(row.job.prompt), self.longest_paged), row.length)

    def source_length(self, job: Job) -> int:
        if job.source is None:
            return 0
        return self.fixed_source_length if job.source.is_floating_point() else job.input_tokens

    def own_bytes(self, job: Job, length: int) -> int:
        tokens = length + self.source_length(job)
        return job.beams * (self.own_fixed_bytes + self.own_token_bytes * tokens)

    def most_bytes(self, job: Job, new_tokens: int) -> int:
        """The most that the job can take with so many new tokens."""
        length = len(job.prompt) + new_tokens
        shared = (len(job.prompt) - 1) // self.block_size
        # A beam may hold one more block for a moment, while it copies its last.
        own = self.blocks_for(min(length, self.longest_paged)) - shared + (job.beams > 1)
        blocks = shared + job.beams * own + self.blocks_for(self.source_length(job))
        apart = self.own_bytes(job, length) if length > self.longest_paged else 0
        return max(blocks * self.block_bytes, apart)

    def new_cache(self) -> PagedCache | None:
        """On a GPU it has one more block, for the rows that fill a CUDA graph up."""
        if not self.network:
            return None
        shape = self.network.token_shape
        blocks = self.budget // self.block_bytes + (shape.device.type == "cuda")
        return PagedCache(shape, blocks, self.block_size)

    def share_of_gpu(self, device: torch.device, rows: int, context: int, instances: int) -> int:
        """Half of the free memory goes to the model's instances, which leaves the rest to their
        steps and to other models. None takes more than its rows could ever fill."""
        torch.cuda.empty_cache()
        share = torch.cuda.mem_get_info(device)[0] // (2 * instances)
        source = max(
            self.fixed_source_length, context if self.network and self.network.has_encoder else 0
        )
        paged = (self.blocks_for(context) + self.blocks_for(source) + 1) * self.block_bytes
        own = self.own_fixed_bytes + self.own_token_bytes * (context + source)
        return int(min(share, rows * max(paged, own)))
