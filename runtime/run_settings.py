"""How a run takes its settings: once, and the same on every rank. It writes back those that it derives."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from runtime.console import UserError, warn
from runtime.devices import pick_device, set_up_device
from runtime.distributed import all_gather_object, from_rank_0, init_process_group
from runtime.flags import Settings
from runtime.identity import Identity, run_differences
from runtime.plan import Plan, TrainConfig


def join_ranks(settings: Settings, identify: Callable[[TrainConfig], Identity]) -> tuple[TrainConfig, Identity]:
    """Sets up the device and the process group. Nodes read their own files, so their runs are compared."""
    config = TrainConfig.from_settings(settings)
    if getattr(settings, "dry_run", False):
        raise UserError("this recipe would train, as it has no dry run: leave out --dry_run and --plan_for.")
    device = pick_device(config.device)
    set_up_device(device, config.max_vram_gib)
    init_process_group(device)
    identities = all_gather_object(identify(config))
    for number, theirs in enumerate(identities):
        if differences := run_differences(identities[0], theirs):
            raise UserError(f"rank {number} differs from rank 0 in {differences}: give all nodes the same.")
    # Defaults may follow the card, and cards may differ. So rank 0's numbers hold.
    numbers = {name: value for name, value in vars(settings).items() if type(value) in (int, float)}
    numbers.pop("max_vram_gib", None)
    vars(settings).update(from_rank_0(numbers))
    config = TrainConfig.from_settings(settings).for_device(device)
    return replace(config, device=str(device)), identities[0]


class PublishedSettings:
    """Writes what a run has derived into its settings, for the recipe to read."""

    def __init__(self, settings: Settings, config: TrainConfig, plan: Plan, **derived: Any) -> None:
        values = asdict(config) | derived
        values["batch_size"] = plan.batch_size
        values["global_tokens"] = plan.global_tokens
        values["grad_accum_steps"] = config.grad_accum_steps or plan.grad_accum_steps  # A given one sizes the step.
        self._settings = settings
        self._published = {name: value for name, value in values.items() if name in vars(settings)}
        vars(settings).update(self._published)

    def warn_if_edited(self) -> None:
        for name, value in list(self._published.items()):
            if getattr(self._settings, name) != value:
                warn(f"a run reads its settings once, so changing {name} has no effect on it.")
                del self._published[name]
