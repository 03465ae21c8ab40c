"""Optuna's studies and trials."""

from msgspec.structs import replace

from replaydb._core.arguments import label
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.settings import DEFAULTS
from replaydb._features.studies import messages as m
from replaydb._features.studies.engine.kind import StudyKind
from replaydb._features.studies.engine.studies import Studies
from replaydb._features.studies.engine.trial import TRIALS, read_trials
from replaydb._features.studies.engine.trials import DONE, Trials, stored_page
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY
from replaydb._kernel.dispatch import Call, handles, handles_spooled
from replaydb._kernel.lock import unlocked
from replaydb._kernel.registry import other_kind
from replaydb._kernel.storage.cursor import Cursor


def _studies(call: Call) -> Studies:
    return call.store.registry.held(Studies)


@handles(m.ListStudies)
def list_studies(call: Call, request: m.ListStudies) -> m.StudyIds:
    return m.StudyIds(_studies(call).ids())


@handles(m.GetStudy)
def get_study(call: Call, request: m.GetStudy) -> m.Study:
    return _studies(call).get(request.study).describe()


def _exists(call: Call, name: str) -> bool:
    if name:  # Optuna allows the empty one
        label("A study's name", name)
    if (entry := call.store.registry.entries.get(name)) and entry.kind != StudyKind.name:
        raise other_kind(entry, StudyKind.article)
    return entry is not None


def _create(call: Call, cursor: Cursor, request: m.CreateStudy) -> None:
    if not _exists(call, request.name):
        score = "value" if len(request.directions) == 1 else None
        settings = replace(DEFAULTS["study"], score=score, goal=request.directions[0])
        _studies(call).create(call.store.registry.create(cursor, request.name, "study", settings), request)


@handles(m.CreateStudy)
async def create_study(call: Call, request: m.CreateStudy) -> int | None:
    if not _exists(call, request.name):
        await call.exclusively(lambda cursor: _create(call, cursor, request))
    study = _studies(call).get(call.store.registry.entry(request.name).id)
    return study.entry.id if study.created.token == request.token else None


@handles_spooled(m.CreateStudy)
def create_spooled(call: Call, cursor: Cursor, request: m.CreateStudy) -> None:
    if request.name in call.store.registry.entries:
        raise InvalidInput(f"The store has something named {request.name!r} already. Use another name.")
    _create(call, cursor, request)


@handles_spooled(m.AddTrials)
def add_trials(call: Call, cursor: Cursor, change: m.AddTrials) -> None:
    trials = _studies(call).trials(call.store.registry.entry(change.name).id)
    for trial in change.trials:
        trials.add(trial, None)


@handles(m.DeleteStudy)
async def delete_study(call: Call, request: m.DeleteStudy) -> None:
    def drop(cursor: Cursor) -> None:
        call.store.registry.drop(cursor, _studies(call).get(request.study).entry.name)

    if not call.is_repeat:
        _studies(call).get(request.study)
        await call.exclusively(lambda cursor: call.once(lambda: drop(cursor)))


@handles(m.SetStudyAttr)
async def set_study_attr(call: Call, request: m.SetStudyAttr) -> None:
    await call.keep_pace()
    study = _studies(call).get(request.study)
    call.once(lambda: study.set_attr(request.scope, request.key, request.value, request.exact))
    call.reply_when_durable()


async def _stored_number(call: Call, study: int, column: str, token: int) -> int | None:
    """The trial that an earlier owner made or changed for this request, if it did."""
    if not call.again:
        return None
    query, committer = f"SELECT number FROM {TRIALS} WHERE collection = ? AND {column} = ?", call.store.committer
    number: int | None = await unlocked(
        committer.read_acknowledged, lambda cursor: cursor.one(query, [study, token]), committer.latest
    )
    return number


def _commit_trial(call: Call, state: m.TrialState) -> None:
    call.reply_when_kept() if state == "RUNNING" else call.reply_when_durable()


@handles(m.CreateTrial)
async def create_trial(call: Call, request: m.CreateTrial) -> int:
    await call.keep_pace()
    number = await _stored_number(call, request.study, "created_by", request.token)
    trials = _studies(call).trials(request.study)
    if number is None:
        number = trials.by_creator.get(request.token)
    if number is None:
        number = trials.add(request.trial, request.token).number
    _commit_trial(call, request.trial.state)
    return number


@handles(m.StartTrial)
async def start_trial(call: Call, request: m.StartTrial) -> m.Trial:
    await call.keep_pace()
    trial = _studies(call).trials(request.study).start(request, call.client.holder).message()
    call.reply_when_kept()
    return trial


def _locate(call: Call, trial_id: int) -> tuple[Trials, int]:
    study, number = divmod(trial_id, TRIAL_IDS_PER_STUDY)
    try:
        trials = _studies(call).trials(study)
    except NotFound:
        trials = None
    if trials is None or number >= len(trials):
        raise NotFound(f"The store has no trial with the id {trial_id}. Its study may have been deleted.")
    return trials, number


@handles(m.SetTrialState)
async def set_trial_state(call: Call, request: m.SetTrialState) -> m.Verdict:
    await call.keep_pace()
    stored = await _stored_number(call, request.trial // TRIAL_IDS_PER_STUDY, "changed_by", request.token)
    trials, number = _locate(call, request.trial)
    trial = trials.in_memory.get(number)
    if stored is not None or (trial and trial.changed_by == request.token):
        verdict = DONE
    elif trial is None or trial.is_finished:
        return m.Verdict("finished")
    else:
        verdict = trials.set_state(trial, request, call.client.holder)
    _commit_trial(call, request.state)
    return verdict


@handles(m.SetTrialParam, m.SetTrialAttr, m.ReportStep)
def write_to_trial(call: Call, write: m.SetTrialParam | m.SetTrialAttr | m.ReportStep) -> m.Verdict:
    """A refusal is a verdict and not an error, which another thread of the client might be the one to meet."""
    try:
        trials, number = _locate(call, write.trial)
    except NotFound:
        return m.Verdict("missing")
    trial = trials.in_memory.get(number)
    if trial is None or trial.is_finished:
        return m.Verdict("finished")
    match write:
        case m.SetTrialParam():
            return trials.set_param(trial, write.key, write.value, write.distribution)
        case m.SetTrialAttr():
            return trials.set_attr(trial, write.scope, write.key, write.value, write.exact)
        case m.ReportStep():
            return trials.report(trial, write.step, write.value)


@handles(m.GetTrial)
async def get_trial(call: Call, request: m.GetTrial) -> m.Trial:
    trials, number = _locate(call, request.trial)
    if trial := trials.in_memory.get(number):
        return trial.message()
    study, read = request.trial // TRIAL_IDS_PER_STUDY, call.store.committer.read_acknowledged
    found: list[tuple[int, m.Trial]] = await unlocked(
        read, lambda cursor: read_trials(cursor, study, f"number = {number}"), trials.stored_in
    )
    if not found:
        raise NotFound(f"The trial with the id {request.trial} has been deleted with its study.")
    return found[0][1]


@handles(m.GetBestTrial)
def get_best_trial(call: Call, request: m.GetBestTrial) -> m.Trial | None:
    best = _studies(call).trials(request.study).best
    return best.message() if best else None


@handles(m.CountTrials)
def count_trials(call: Call, request: m.CountTrials) -> int:
    counts = _studies(call).trials(request.study).totals.states
    return sum(counts[state] for state in request.states)


@handles(m.GetTrialChanges)
async def get_trial_changes(call: Call, request: m.GetTrialChanges) -> m.TrialChanges:
    trials, read = _studies(call).trials(request.study), call.store.committer.read_acknowledged
    since, after = (request.since, request.after) if request.epoch == trials.epoch else (0, 0)
    if after >= (last := trials.stored_to):
        return m.TrialChanges(trials.epoch, trials.version, False, trials.changed_since(since, request.finished_only))
    page, end = await unlocked(read, lambda cursor: stored_page(cursor, request.study, after, last), trials.stored_in)
    return m.TrialChanges(trials.epoch, end, True, page)
