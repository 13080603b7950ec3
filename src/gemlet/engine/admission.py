"""Which jobs may hold pages, within a budget. Pages that several share count for each.

A job starts only if there is room for its prompt and a good part of its reply, and for as much more of every running
reply. It is preempted only when the very next step would not fit. The gap between the two rules keeps a job from being
computed again and again, and the order of arrival, which both follow, keeps any from starving.
"""

from gemlet.engine.draft_costs import MOST_DRAFTED
from gemlet.engine.job import Job

RESERVED_TOKENS = 512
_RESERVED_SHARE = 8  # and one token for so many that it has, since a longer job costs more to compute again


def admit(jobs: list[Job], budget: int | None, step_rows: int) -> list[Job]:
    """The jobs of the next step, oldest first. One that can run is always among them, whatever its size."""
    if budget is None:
        return [job for job in jobs if job.admitted or job.runnable]
    newcomers = _newcomers(jobs, budget, step_rows)
    return _fitting([job for job in jobs if job.admitted or job in newcomers], budget, step_rows)


def _newcomers(jobs: list[Job], budget: int, step_rows: int) -> list[Job]:
    def reserved(job: Job) -> int:
        return job.page_bytes(RESERVED_TOKENS + job.length // _RESERVED_SHARE, step_rows)

    if not (waiting := [job for job in jobs if not job.admitted and job.runnable]):
        return []
    running = [job for job in jobs if job.admitted]
    room, count = budget - sum(map(reserved, running)), 0
    for job in waiting:
        room -= reserved(job)
        if room < 0:
            break
        count += 1
    if not any(job.runnable for job in running):
        count = max(count, 1)
    return waiting[:count]


def _fitting(running: list[Job], budget: int, step_rows: int) -> list[Job]:
    """Those that are waiting for more of their prompt give way first, and then the youngest."""
    needs = {job: job.page_bytes(MOST_DRAFTED, step_rows) for job in running}
    room = budget - sum(needs.values())
    while room < 0 and len(running) > 1:
        victim = next((job for job in reversed(running) if not job.runnable), running[-1])
        running.remove(victim)
        room += needs[victim]
    if room < sum(job.unsaved_bytes for job in running):
        for job in running:
            job.save_snapshots()
    return running
