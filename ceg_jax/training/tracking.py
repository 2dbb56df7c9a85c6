"""A run's curves in Weights & Biases. Once the run has begun, a failure there is only a warning."""

import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ceg_jax import storage
from ceg_jax.errors import UserError
from ceg_jax.settings import STAGES, Settings
from ceg_jax.storage import Place

log = logging.getLogger(__name__)

RUN_ID = "wandb.json"
FINISH_SECONDS = 120  # by default, W&B waits for ever for a server that is gone

_run: ContextVar[Any] = ContextVar("wandb_run", default=None)


def check_project(project: str) -> None:
    try:
        from wandb import Settings, errors  # `import wandb` would also accept its folder of logs, ./wandb
    except ImportError as error:
        raise UserError('log.wandb needs Weights & Biases. Install it with: pip install ".[wandb]"') from error
    try:
        Settings(project=project)
    except errors.UsageError as error:
        raise UserError(f"log.wandb: {error}. A team is named by WANDB_ENTITY.") from error


@contextmanager
def tracking(settings: Settings, root: Place) -> Iterator[None]:
    """Within it, `track` logs to the W&B run that belongs to the run's folder."""
    import wandb

    run, exit_code = None, 1
    with _only_warning():
        if not storage.exists(root / RUN_ID):
            storage.write_json(root / RUN_ID, {"id": uuid.uuid4().hex})
        run = wandb.init(
            project=settings.log.wandb,
            id=storage.read_json(root / RUN_ID)["id"],
            name=f"{root.resolve().parent.name}/{root.resolve().name}",  # a sweep's folders are VARIANT/seed-N
            config={key.replace(".", "/"): value for key, value in settings.flat().items()},  # it forbids dots
            resume="allow",
            reinit="create_new",  # leaves alone a run that the caller has open
            save_code=False,
            settings=wandb.Settings(console="off", finish_timeout=FINISH_SECONDS),  # the console shows stories
        )
        for stage in STAGES:  # W&B's own step cannot go back, as ours does with each stage and after a kill
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        _run.set(run)
    try:
        yield
        exit_code = 0
    finally:
        _run.set(None)
        if run:
            with _only_warning():
                run.finish(exit_code)


def track(stage: str, values: Mapping[str, Any]) -> None:
    """Sends only numbers, since stories under licence must stay here."""
    if run := _run.get():
        with _only_warning():
            run.log({f"{stage}/{key}": value for key, value in values.items() if isinstance(value, int | float)})


@contextmanager
def _only_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _run.set(None)
        log.warning("Weights & Biases failed, and gets no more of this launch. The run is unaffected. %r", error)
