"""Asking the server: many calls side by side, with each answer saved as it arrives so that none is asked for twice."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ceg_jax.data.fingerprints import fingerprint
from ceg_jax.data.preview import printable
from ceg_jax.errors import UserError
from ceg_jax.interrupts import Stopped, stop_requested
from ceg_jax.progress import progress
from ceg_jax.served.prompt import Chat, Prompt
from ceg_jax.storage import Place
from ceg_jax.storage.mirror import Mirror

log = logging.getLogger(__name__)

ANSWERS = "answers.jsonl"
RECORD = "served.json"
KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES = 5
# Most refusals are plain text. An ending such as "I can't help but smile" is none.
_REFUSAL = re.compile(
    r"as an ai(,| (language )?(model|assistant))"
    r"|((I.m |I am )?sorry|I apologi[sz]e)[,.] (but )?(I (can.?t|cannot)|I( a|.)m (unable|not able)|as an ai)"
    r"|I (can.?t|cannot|won.t) (assist|comply|fulfil|help (you )?with (that|this))",
    re.IGNORECASE,
)


class Answer(NamedTuple):
    text: str  # on one line; it is empty if there is a fault
    fault: str = ""  # "empty", "cut off", "refused", or a task's own

    @classmethod
    def of(cls, text: str, finish_reason: str) -> "Answer":
        text = " ".join(text.rpartition("</think>")[2].split())
        if finish_reason == "content_filter" or _REFUSAL.match(text):
            return cls("", "refused")
        return cls("", "cut off") if finish_reason == "length" else cls(text, "" if text else "empty")


@dataclass(frozen=True)
class ServedModel:
    server: str
    name: str
    prompt: Prompt
    max_new_tokens: int
    parallel: int

    def ask(self, chats: Iterable[Chat], count: int, folder: Place) -> list[Answer]:
        """Answers `count` chats greedily. An error or a request to stop first waits for the calls under way."""
        keys: list[str] = []
        running: dict[Future[None], str] = {}
        failures: list[BaseException] = []
        with (
            self._connection() as call,
            Mirror(folder, [ANSWERS]) as mirror,
            _saved_answers(mirror.local / ANSWERS, self.max_new_tokens) as (answers, save),
            ThreadPoolExecutor(self.parallel) as pool,
            progress(f"asking {self.name}", count, "answers") as advance,
        ):
            if answers:
                log.info("%s holds %d answers, which are not asked for again.", folder / ANSWERS, len(answers))

            def answer(key: str, chat: Chat) -> None:
                save(key, *call(chat))  # in the call's own thread, which even a second Ctrl-C waits for

            def collect(leaving: int) -> None:
                while len(running) > leaving:
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        del running[future]
                        if error := future.exception():
                            failures.append(error)
                        else:
                            advance(1)
                    mirror.push_if_due()

            for chat in chats:
                collect(self.parallel - 1)
                if failures or stop_requested():
                    break
                # The server's address is left out, since a job that is started again often gets another.
                keys.append(key := fingerprint([self.name, chat]))
                if key in answers or key in running.values():
                    advance(1)
                else:
                    running[pool.submit(answer, key, chat)] = key
            collect(0)
        if failures or len(keys) < count:
            raise failures[0] if failures else Stopped
        return [answers[key] for key in keys]

    def review(self, answers: Sequence[Answer], folder: Place, *, needed: float = 0) -> dict[str, Any]:
        """Shows the faults, and returns the record of this work. More than the share `needed` must be usable."""
        faults = Counter(answer.fault for answer in answers if answer.fault)
        if faults:
            counts = ", ".join(f"{count:,} {fault}" for fault, count in faults.items())
            advice = f" The limit was {self.max_new_tokens} new tokens." if "cut off" in faults else ""
            shown = f"{faults.total():,} of {len(answers):,} answers are unusable: {counts}.{advice}"
            if len(answers) - faults.total() <= needed * len(answers):
                raise UserError(f"{shown} Read them in {folder / ANSWERS}, and change the prompt, limit or model.")
            log.warning("%s They are in %s.", shown, folder / ANSWERS)
        record = {"model": self.name, "prompt": self.prompt.turns, "max_new_tokens": self.max_new_tokens}
        return record | {"answers": len(answers), "unusable": dict(faults)}

    @contextmanager
    def _connection(self) -> Iterator[Callable[[Chat], tuple[str, str]]]:
        """Yields a function that returns the text of a chat's answer, and why that text ended."""
        try:
            import openai
        except ImportError:
            raise UserError('A served model needs its client. Install it with: pip install ".[served]"') from None
        key = os.environ.get(KEY_VARIABLE, "").strip()

        def call(chat: Any) -> tuple[str, str]:
            try:
                reply = client.chat.completions.create(
                    model=self.name, messages=chat, temperature=0, max_tokens=self.max_new_tokens
                )
                message, reason = reply.choices[0].message, reply.choices[0].finish_reason
                if reason not in ("abort", "error"):  # vLLM's words for an answer that it broke off
                    return (message.refusal, "content_filter") if message.refusal else (message.content or "", reason)
                said = f"it broke the answer off, with the reason {reason!r}"
            except openai.APIError as error:
                if error.code == "content_filter":
                    return "", "content_filter"
                is_reply = isinstance(error, openai.APIStatusError)
                said = f"{error.status_code}: {error.response.text}" if is_reply else f"{error} {error.__cause__}"
                said = printable(said.replace(key, KEY_VARIABLE) if key else said)[:300]
            except (AttributeError, IndexError, TypeError, ValueError):  # the client does not check a reply's form
                said = "its reply is not a chat completion"
            raise UserError(
                f"{self.server} gave no answer from {self.name} ({said}). Check the server, the model's name and "
                f"any {KEY_VARIABLE}. The same command then continues."
            )

        # A redirect would send the stories to an address that the user did not name.
        http = openai.DefaultHttpxClient(follow_redirects=False)
        with openai.OpenAI(
            base_url=self.server, api_key=key or "none", max_retries=RETRIES, http_client=http
        ) as client:
            yield call


@contextmanager
def _saved_answers(path: Path, limit: int) -> Iterator[tuple[dict[str, Answer], Callable[[str, str, str], None]]]:
    """Yields the file's answers by key, and a function that adds one. A whole answer serves a higher limit too."""
    answers: dict[str, Answer] = {}
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            with suppress(AttributeError, KeyError, TypeError, ValueError):  # a kill may have left half a line
                saved = json.loads(line)
                if saved["limit"] == limit or (saved["limit"] < limit and saved["finish_reason"] != "length"):
                    answers[saved["key"]] = Answer.of(saved["text"], saved["finish_reason"])
        if file.tell() and not line.endswith(b"\n"):
            file.write(b"\n")

        def save(key: str, text: str, finish_reason: str) -> None:
            answers[key] = Answer.of(text, finish_reason)
            saved = {"key": key, "limit": limit, "finish_reason": finish_reason, "text": text}
            file.write(json.dumps(saved).encode() + b"\n")
            file.flush()

        yield answers, save
