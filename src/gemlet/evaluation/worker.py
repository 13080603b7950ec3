"""Each subject runs in a process of its own: peak memory cannot be reset, and freed weights are seldom given back.

The job goes in on stdin and messages come out on stdout, all pickled. Only the parent writes to the terminal.
"""

import os
import pickle
import sys
import warnings
from dataclasses import dataclass

from gemlet.api.loader import LoadOptions
from gemlet.errors import GemletError
from gemlet.evaluation.subjects import Subject
from gemlet.evaluation.trial import Outcome, Report, Trial
from gemlet.system import KILLED_STATUS, peak_memory, start_python


@dataclass(frozen=True)
class Result:
    subject: Subject
    outcome: Outcome
    template: str | None  # the Jinja source, if the prompts went through one
    context: int
    window: int | None
    kv_type: str
    shortlist: bool
    backend: str
    peak_memory_bytes: int


def measure(subject: Subject, options: LoadOptions, trial: Trial, report: Report) -> Result:
    """In this process."""
    model = subject.load(options)
    outcome = trial.run(model, report)
    backend = model.engine.backend
    return Result(
        subject=subject,
        outcome=outcome,
        template=model.chat_format.source if outcome.chat else None,
        context=model.context,
        window=backend.spec.window,
        kv_type=backend.kv_type,
        shortlist=backend.shortlisted,
        backend=backend.description,
        peak_memory_bytes=peak_memory(),
    )


def measure_apart(subject: Subject, options: LoadOptions, trial: Trial, report: Report) -> Result:
    with start_python(f"from {__name__} import serve; serve()") as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump((subject, options, trial), process.stdin)
            while not isinstance(message := pickle.load(process.stdout), Result):
                if isinstance(message, Warning):
                    warnings.warn(f"{subject.label}: {message}", stacklevel=1)
                elif isinstance(message, Exception):
                    raise message
                else:
                    report(*message)
            return message
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = process.wait()
            cause = f"ended with status {status}"
            if status == KILLED_STATUS:
                cause = "was killed, perhaps for lack of memory"
            raise GemletError(f"The process that ran {subject.label} {cause}.") from None
        finally:
            process.kill()


def serve() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get among the messages

    def send(message: object) -> None:
        try:
            channel.write(pickle.dumps(message))
            channel.flush()
        except BrokenPipeError:  # the parent has gone
            os._exit(1)

    warnings.showwarning = lambda message, *where, **more: send(UserWarning(str(message)))
    subject, options, trial = pickle.load(sys.stdin.buffer)
    try:
        send(measure(subject, options, trial, lambda done, total: send((done, total))))
    except (GemletError, OSError, MemoryError) as error:
        send(error)
