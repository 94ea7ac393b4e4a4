"""What the hosts share whose servers take a whole list of answers at the end."""

from .._errors import ConfigError
from .._run.runner import Runner


def require_inline(runner: Runner, server: str) -> Runner:
    if runner.options.scheduler != "inline" or runner.options.keep_on_device:
        raise ConfigError(
            f"{server} takes all answers together and from the host, so it cannot use "
            'scheduler="preemptive" or keep_on_device. Remove the option'
        )
    return runner
