"""The flags that name a served language model, and its endings for `evaluate` and `generate`."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ceg_jax.cli.data_flags import Selection, whole_number
from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.records import Prediction, Story
from ceg_jax.errors import UserError
from ceg_jax.interrupts import Stopped, deferring_interrupts
from ceg_jax.settings import DecodeOptions, TeacherSettings, check_server
from ceg_jax.storage import Place, locks

if TYPE_CHECKING:
    from ceg_jax.served.client import ServedModel

log = logging.getLogger(__name__)

_SERVED_ONLY = ("prompt", "parallel", "shots", "shots_from")
_SAVED_ONLY = (
    *(option.name for option in dataclasses.fields(DecodeOptions) if option.name not in ("max_new_tokens", "seed")),
    *("predictions", "also", "explain", "skip_overlong", "dtype", "precision", "distributed", "coordinator"),
)


def add_server_flags(parser: argparse.ArgumentParser, *, judging: bool = False) -> None:
    group = parser.add_argument_group("a served language model", "Any key is read from OPENAI_API_KEY.")
    group.add_argument("--server", required=judging, metavar="URL", help="an OpenAI-compatible server, ending in /v1")
    group.add_argument("--prompt", metavar="FILE", help="a prompt of your own")
    group.add_argument("--parallel", type=whole_number, metavar="N", help=f"calls at once ({TeacherSettings.parallel})")
    if not judging:
        group.add_argument("--shots", type=whole_number, metavar="N", help="training stories to show it first (0)")
        group.add_argument("--shots_from", metavar="PATH", help="the data whose training split has them (--data)")


def refuse_unread_flags(args: argparse.Namespace) -> None:
    given = [name for name in (_SAVED_ONLY if args.server else _SERVED_ONLY) if getattr(args, name, None)]
    given += ["events"] if args.server and args.events not in (None, "generated") else []
    if given:
        raise UserError(f"--{given[0]} {'does not apply to a model behind' if args.server else 'needs'} --server.")


def open_served(args: argparse.Namespace, task: str) -> "ServedModel":
    from ceg_jax.served.client import ServedModel
    from ceg_jax.served.prompt import Prompt

    check_server(args.server, "--server")
    if any(number is not None and number < 1 for number in (args.parallel, args.max_new_tokens)):
        raise UserError("--parallel and --max_new_tokens are at least 1.")
    tokens, parallel = args.max_new_tokens or DecodeOptions.max_new_tokens, args.parallel or TeacherSettings.parallel
    return ServedModel(args.server, args.model, Prompt.read(task, args.prompt), tokens, parallel)


@contextmanager
def asking_into(folder: Place) -> Iterator[None]:
    """Holds the folder of a command's answers. On SIGTERM or Ctrl-C, the rest of the block is skipped."""
    try:
        with locks.lock(folder, f"Another command is writing {folder}. Wait for it."), deferring_interrupts():
            yield
    except Stopped:
        log.info("Stopped, with the answers so far saved in %s. Run the same command again to continue.", folder)


@dataclasses.dataclass(frozen=True)
class ServedBaseline:
    model: "ServedModel"
    stories: Sequence[Story]
    shots: Sequence[Story]

    @classmethod
    def of(cls, args: argparse.Namespace, stories: Sequence[Story], selection: Selection | None) -> "ServedBaseline":
        from ceg_jax.data.stories import read_stories
        from ceg_jax.served.tasks import draw_shots

        model = open_served(args, "ending")
        if not args.shots:
            if args.shots_from:
                raise UserError("--shots_from needs --shots.")
            return cls(model, stories, ())
        if not (source := args.shots_from or args.data):
            raise UserError("With --story, --shots needs --shots_from to name the training stories.")
        # The whole split is held out, so that --limit changes no shot and its answers serve the whole too.
        scored = selection.source.split(selection.split) if selection else stories
        return cls(model, stories, draw_shots(read_stories(source).split("train"), scored, args.shots, args.seed or 0))

    @property
    def default_folder(self) -> Path:
        """The same command finds its answers again."""
        asked = [[story.context for story in stories] for stories in (self.stories, self.shots)]
        digest = fingerprint([self.model.server, self.model.name, self.model.prompt.turns, asked])
        return Path(f"runs/served-{digest[:8]}")

    def write(self, folder: Place) -> tuple[list[Prediction], bytes, dict[str, Any]]:
        """Returns the predictions, their file and their settings. An unusable answer gives an empty ending."""
        from ceg_jax.data.endings import prediction_line
        from ceg_jax.served.tasks import ask_endings

        answers = ask_endings(self.model, self.stories, self.shots, folder)
        record = self.model.review(answers, folder) | {"shots": [[*s.context, s.ending] for s in self.shots]}
        found = [Prediction(s.context, s.ending, answer.text) for s, answer in zip(self.stories, answers, strict=True)]
        lines = (prediction_line(one, unusable=answer.fault) + "\n" for one, answer in zip(found, answers, strict=True))
        return found, "".join(lines).encode(), {"model": self.model.name, "served": record}
