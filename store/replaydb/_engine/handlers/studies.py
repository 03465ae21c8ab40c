"""Optuna's studies and trials."""

from replaydb import _protocol as p
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.study.trial import TRIALS, read_trials
from replaydb._engine.kinds.study.trials import DONE, Trials, stored_page
from replaydb._engine.storage.cursor import Cursor
from replaydb._errors import InvalidInput, NotFound


@handles(p.ListStudies)
def list_studies(call: Call, request: p.ListStudies) -> p.StudyIds:
    return p.StudyIds(call.store.registry.studies.ids())


@handles(p.GetStudy)
def get_study(call: Call, request: p.GetStudy) -> p.Study:
    return call.store.registry.studies.get(request.study).describe()


@handles(p.CreateStudy, locked=False)
def create_study(call: Call, request: p.CreateStudy) -> int | None:
    store, registry = call.store, call.store.registry
    with store.lock:
        registry.check_study_name(request.name)
        exists = request.name in registry.entries
    if not exists:
        with store.exclusive() as cursor:
            if request.name not in registry.entries:
                registry.create_study(cursor, request)
    with store.lock:
        registry.check_study_name(request.name)
        study = registry.studies.get(registry.entry(request.name).id)
    return study.entry.id if study.created.token == request.token else None


def apply_spooled(call: Call, cursor: Cursor, change: p.CreateStudy | p.AddTrials) -> None:
    """It needs the exclusive section."""
    registry = call.store.registry
    if isinstance(change, p.AddTrials):
        trials = registry.studies.trials(registry.entry(change.name).id)
        for trial in change.trials:
            trials.add(trial, None)
    elif change.name in registry.entries:
        raise InvalidInput(f"The store has something named {change.name!r} already. Use another name.")
    else:
        registry.check_study_name(change.name)
        registry.create_study(cursor, change)


@handles(p.DeleteStudy, locked=False)
def delete_study(call: Call, request: p.DeleteStudy) -> None:
    store, registry = call.store, call.store.registry
    with store.lock:
        if call.is_repeat:
            return
        registry.studies.get(request.study)
    with store.exclusive() as cursor:
        call.once(lambda: registry.drop(cursor, registry.studies.get(request.study).entry.name))


@handles(p.SetStudyAttr, locked=False)
def set_study_attr(call: Call, request: p.SetStudyAttr) -> None:
    call.store.committer.admit_writer()
    with call.store.lock:
        study = call.store.registry.studies.get(request.study)
        call.once(lambda: study.set_attr(request.scope, request.key, request.value, request.exact))
    call.store.committer.commit()


def _stored_number(call: Call, study: int, column: str, token: int) -> int | None:
    """The trial that an earlier owner made or changed for this request, if it did."""
    if not call.again:
        return None
    query = f"SELECT number FROM {TRIALS} WHERE collection = ? AND {column} = ?"
    committer = call.store.committer
    number: int | None = committer.read_acknowledged(lambda c: c.one(query, [study, token]), committer.latest)
    return number


def _commit_trial(call: Call, number: int, state: p.TrialState) -> None:
    """That a local worker has begun a trial need only outlive the owner, since a power cut ends the worker too."""
    call.store.committer.commit(number, sync=state != "RUNNING" or not call.client.holder.process)


@handles(p.CreateTrial, locked=False)
def create_trial(call: Call, request: p.CreateTrial) -> int:
    store = call.store
    store.committer.admit_writer()
    number = _stored_number(call, request.study, "created_by", request.token)
    with store.lock:
        trials = store.registry.studies.trials(request.study)
        if number is None:
            number = trials.by_creator.get(request.token)
        if number is None:
            number = trials.add(request.trial, request.token).number
        made_in = store.committer.latest
    _commit_trial(call, made_in, request.trial.state)
    return number


@handles(p.StartTrial, locked=False)
def start_trial(call: Call, request: p.StartTrial) -> p.Trial:
    store = call.store
    store.committer.admit_writer()
    with store.lock:
        trial = store.registry.studies.trials(request.study).start(request, call.client.holder).message()
        started_in = store.committer.latest
    _commit_trial(call, started_in, "RUNNING")
    return trial


def _locate(call: Call, trial_id: int) -> tuple[Trials, int]:
    study, number = divmod(trial_id, p.TRIAL_IDS_PER_STUDY)
    try:
        trials = call.store.registry.studies.trials(study)
    except NotFound:
        trials = None
    if trials is None or number >= len(trials):
        raise NotFound(f"The store has no trial with the id {trial_id}. Its study may have been deleted.")
    return trials, number


@handles(p.SetTrialState, locked=False)
def set_trial_state(call: Call, request: p.SetTrialState) -> p.Verdict:
    store = call.store
    store.committer.admit_writer()
    stored = _stored_number(call, request.trial // p.TRIAL_IDS_PER_STUDY, "changed_by", request.token)
    with store.lock:
        trials, number = _locate(call, request.trial)
        trial = trials.in_memory.get(number)
        if stored is not None or (trial and trial.changed_by == request.token):
            verdict = DONE
        elif trial is None or trial.is_finished:
            return p.Verdict("finished")
        else:
            verdict = trials.set_state(trial, request, call.client.holder)
        changed_in = store.committer.latest
    _commit_trial(call, changed_in, request.state)
    return verdict


@handles(p.SetTrialParam, p.SetTrialAttr, p.ReportStep)
def write_to_trial(call: Call, write: p.StudyWrite) -> p.Verdict:
    """A refusal is a verdict and not an error, which another thread of the client might be the one to meet."""
    try:
        trials, number = _locate(call, write.trial)
    except NotFound:
        return p.Verdict("missing")
    trial = trials.in_memory.get(number)
    if trial is None or trial.is_finished:
        return p.Verdict("finished")
    match write:
        case p.SetTrialParam():
            return trials.set_param(trial, write.key, write.value, write.distribution)
        case p.SetTrialAttr():
            return trials.set_attr(trial, write.scope, write.key, write.value, write.exact)
        case p.ReportStep():
            return trials.report(trial, write.step, write.value)


@handles(p.GetTrial, locked=False)
def get_trial(call: Call, request: p.GetTrial) -> p.Trial:
    store = call.store
    with store.lock:
        trials, number = _locate(call, request.trial)
        if trial := trials.in_memory.get(number):
            return trial.message()
    study = request.trial // p.TRIAL_IDS_PER_STUDY
    found = store.committer.read_acknowledged(
        lambda cursor: read_trials(cursor, study, f"number = {number}"), trials.stored_in
    )
    if not found:
        raise NotFound(f"The trial with the id {request.trial} has been deleted with its study.")
    return found[0][1]


@handles(p.GetBestTrial)
def get_best_trial(call: Call, request: p.GetBestTrial) -> p.Trial | None:
    best = call.store.registry.studies.trials(request.study).best
    return best.message() if best else None


@handles(p.CountTrials)
def count_trials(call: Call, request: p.CountTrials) -> int:
    counts = call.store.registry.studies.trials(request.study).totals.states
    return sum(counts[state] for state in request.states)


@handles(p.GetTrialChanges, locked=False)
def get_trial_changes(call: Call, request: p.GetTrialChanges) -> p.TrialChanges:
    store = call.store
    with store.lock:
        trials = store.registry.studies.trials(request.study)
        since, after = (request.since, request.after) if request.epoch == trials.epoch else (0, 0)
        if after >= (last := trials.stored_to):
            return p.TrialChanges(
                trials.epoch, trials.version, False, trials.changed_since(since, request.finished_only)
            )
        stored_in = trials.stored_in
    page, end = store.committer.read_acknowledged(lambda c: stored_page(c, request.study, after, last), stored_in)
    return p.TrialChanges(trials.epoch, end, True, page)
