"""A collection's stored settings, and the rules for changing them."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from replaydb._core.arguments import brief, field_names, flag, label, number, one_of, positive, whole
from replaydb._core.embedding import vector_spec
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows.fields import SYSTEM_COLUMNS, Path, Spec
from replaydb._core.sizes import parse_size

MAX_OBJECTIVES = 32

_ALIKE = 0.8  # difflib's ratio, from which two names differ only by a slip

KindName = Literal["buffer", "search", "episodes", "study"]


class _Rule:
    """How a setting's value is checked. One that is `fixed` gives the stored rows their meaning, so cannot change."""

    def __init__(self, check: Callable[..., Any], *, fixed: bool = False, **bounds: Any) -> None:
        self.check, self.is_fixed = partial(check, **bounds), fixed


def _names(name: str, value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(field_names(name, value))))


def _niche(name: str, value: Any) -> tuple[str, ...]:
    if not (names := _names(name, [value] if isinstance(value, str) else value)):
        raise InvalidInput("niche must name at least one field. To have no niches, give None.")
    return names


def _versions(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise InvalidType(f"{name} must be a list; got {brief(value)}.")
    return tuple(dict.fromkeys(version if version == "" else label("version", version) for version in value))


def _objectives(name: str, value: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in value):
        raise InvalidType(f"{name} must be pairs of a name and a goal; got {brief(value)}.")
    if not 0 < len(value) <= MAX_OBJECTIVES:
        raise InvalidInput(f"goal must name from 1 to {MAX_OBJECTIVES} objectives; got {len(value)}.")
    taken = {*SYSTEM_COLUMNS, *DERIVED_COLUMNS["search"], *(spec.name for spec in OWN_FIELDS["search"])}
    for place, (objective, goal) in enumerate(value):
        one_of(f"The goal of {label('An objective', objective)!r}", goal, ("max", "min"))
        if objective in taken and (place, objective) != (0, "score"):
            raise InvalidInput(f"An objective cannot be named {objective!r}, which is taken. Choose another name.")
        taken.add(objective)
    return tuple((str(objective), str(goal)) for objective, goal in value)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Each setting is declared here alone. One whose default is None may be given as None."""

    budget: Annotated[int | None, _Rule(parse_size)] = None
    capacity: Annotated[int | None, _Rule(whole, least=1)] = None
    evict: Annotated[str, _Rule(one_of, choices=("lru", "fifo", "worst", "none"))] = "lru"
    # "lru" was asked for, and is not merely the default.
    lru_chosen: Annotated[bool, _Rule(flag)] = False
    score: Annotated[str | None, _Rule(label, fixed=True)] = None
    goal: Annotated[str, _Rule(one_of, choices=("max", "min"), fixed=True)] = "max"
    keep_best: Annotated[int, _Rule(whole)] = 0
    alpha: Annotated[float, _Rule(number, least=0, most=8)] = 0.6
    # The fields were declared, so no more are learned.
    declared: Annotated[bool, _Rule(flag)] = False
    # Only these names are allowed, and their types are learned.
    names: Annotated[tuple[str, ...] | None, _Rule(_names)] = None
    # Other names are ignored.
    only: Annotated[tuple[str, ...] | None, _Rule(_names)] = None
    min_size: Annotated[int, _Rule(whole)] = 0
    samples_per_insert: Annotated[float | None, _Rule(positive)] = None
    tolerance: Annotated[float, _Rule(number, least=0)] = 1000.0
    pool_capacity: Annotated[int | None, _Rule(whole, least=1)] = None
    group_by: Annotated[str | None, _Rule(label, fixed=True)] = None
    group_size: Annotated[int | None, _Rule(whole, least=1, most=2**20, fixed=True)] = None
    # It has been given a group of any size.
    grouped: Annotated[bool, _Rule(flag)] = False
    embedding: Annotated[str | None, _Rule(label, fixed=True)] = None
    bits: Annotated[int, _Rule(whole, least=1, most=8, fixed=True)] = 4
    keep_exact: Annotated[bool, _Rule(flag, fixed=True)] = True
    keep_codes: Annotated[float, _Rule(number, least=0, most=1)] = 0.25
    max_codes: Annotated[int | None, _Rule(whole)] = None
    quantize_prod: Annotated[bool, _Rule(flag, fixed=True)] = False
    reference: Annotated[float | None, _Rule(positive)] = None
    window: Annotated[int, _Rule(whole, least=1)] = 200
    max_attempts: Annotated[int, _Rule(whole, least=1)] = 5
    history: Annotated[str, _Rule(one_of, choices=("brief", "standard", "full"))] = "standard"
    # Each one's name and goal; `goal` is the first one's.
    objectives: Annotated[tuple[tuple[str, str], ...] | None, _Rule(_objectives)] = None
    niche: Annotated[tuple[str, ...] | None, _Rule(_niche)] = None
    # Of a search's evaluator, oldest first; "" is none, and so is an empty list.
    versions: Annotated[tuple[str, ...], _Rule(_versions)] = ()
    frame_stack: Annotated[int, _Rule(whole, least=1, most=256, fixed=True)] = 1
    stack_axis: Annotated[int, _Rule(whole, least=-1, most=0, fixed=True)] = 0


_RULES: dict[str, _Rule] = {name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()}
_OPTIONAL = {field.name for field in msgspec.structs.fields(Settings) if field.default is None}

DEFAULTS: dict[KindName, Settings] = {
    "buffer": Settings(),
    "search": Settings(score="score", keep_best=10),
    "episodes": Settings(evict="fifo"),
    "study": Settings(evict="none"),
}

# The fields that the store itself fills, which come first in every row.
OWN_FIELDS: dict[KindName, tuple[Spec, ...]] = {
    "buffer": (),
    "search": (
        Spec(("action_str",), "text"),
        Spec(("score",), "float64"),
        Spec(("rank",), "float64"),
        Spec(("on_policy",), "bool"),
    ),
    "episodes": (
        Spec(("episode",), "int64"),
        Spec(("step",), "int32"),
        Spec(("terminated",), "bool"),
        Spec(("truncated",), "bool"),
    ),
    "study": (),
}
# A search learns this field from the first action that has a form. Users never see it, and cannot take its name.
FORM = ("action", "form")
VERSION = ("action", "version")  # likewise, from the first result that has a version
DERIVED_COLUMNS: dict[KindName, tuple[str, ...]] = {
    "buffer": (),
    "search": ("action",),
    "episodes": ("next_obs", "discount"),
}


def checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given (`...` means omitted), each checked on its own."""
    if unknown := changes.keys() - _RULES.keys():
        raise InvalidInput(f"There is no setting named {min(unknown)!r}.")
    if isinstance(goal := changes.get("goal"), Mapping):
        objectives = _objectives("goal", list(goal.items()))
        changes = {**changes, "goal": objectives[0][1], "objectives": objectives}
    return {
        name: None if value is None and name in _OPTIONAL else _RULES[name].check(name, value)
        for name, value in changes.items()
        if value is not ...
    }


def changed(
    kind: KindName, stored: Settings | None, changes: Mapping[str, Any], specs: tuple[Spec, ...] | None = None
) -> Settings:
    """The settings after these changes to a stored collection, which has the fields `specs`, or to a new one."""
    changes = checked(changes)
    if stored is None and changes.get("group_by") is not None and "evict" not in changes:
        changes["evict"] = "none"  # a group that nobody has taken yet is not for eviction
    if kind == "buffer" and changes.get("evict") == "lru" and (stored is None or stored.evict != "lru"):
        changes["lru_chosen"] = True
    settings = msgspec.structs.replace(stored or DEFAULTS[kind], **changes)
    if "versions" in changes:
        settings = msgspec.structs.replace(settings, versions=_with_versions(stored, settings.versions))
    _check_objectives(kind, stored, settings, changes)
    own = {"search": "score", "episodes": "evict"}.get(kind)
    if own and getattr(settings, own) != getattr(DEFAULTS[kind], own):
        raise InvalidInput(f"The setting {own} cannot be chosen for this kind of collection.")
    unscored = stored is not None and (stored.score is None or (specs is not None and not _has(specs, stored.score)))
    for name in (name for name, rule in _RULES.items() if stored and rule.is_fixed):
        old, new = getattr(stored, name), getattr(settings, name)
        if old != new and not (unscored and name in ("score", "goal")):
            raise InvalidInput(
                f"{name} is stored as {old!r}, and {name}={new!r} would change the meaning of the stored "
                f"rows. Omit {name}, use another name, or drop the collection to start it again."
            )
    if settings.score is None and (settings.evict == "worst" or settings.keep_best or settings.niche):
        setting = "evict='worst'" if settings.evict == "worst" else "niche" if settings.niche else "keep_best"
        raise InvalidInput(f"{setting} needs score= to name the field that ranks the rows.")
    if settings.capacity is not None and settings.min_size > settings.capacity:
        raise InvalidInput(f"min_size={settings.min_size} cannot be reached with capacity={settings.capacity}.")
    _check_groups(kind, settings)
    return settings


def _with_versions(stored: Settings | None, given: tuple[str, ...]) -> tuple[str, ...]:
    """Versions are only ever added. New ones go last, unless the list has all the others too, and so gives an order."""
    known = (stored.versions or ("",)) if stored else ()
    if not set(known) <= set(given):
        new = [version for version in given if version not in known]
        given = (*[""] * ("" in new), *known, *filter(None, new))
    return () if given == ("",) else given


def _check_groups(kind: KindName, settings: Settings) -> None:
    if kind in ("search", "episodes") and (settings.evict == "none" or settings.group_by is not None):
        raise InvalidInput("evict='none' and group_by are only for buffers, whose rows can be taken.")
    if (settings.group_by is None) != (settings.group_size is None):
        raise InvalidInput("group_by and group_size go together: the field that names a group, and its rows.")
    if settings.keep_best and (settings.grouped or settings.group_by is not None):
        raise InvalidInput("keep_best keeps single rows, and groups are evicted whole. Give their buffer keep_best=0.")
    if settings.group_size is None:
        return
    if settings.group_size > (settings.capacity or settings.group_size):
        raise InvalidInput(f"group_size={settings.group_size} cannot be reached with capacity={settings.capacity}.")
    if any(names is not None and settings.group_by not in names for names in (settings.names, settings.only)):
        raise InvalidInput(f"group_by={settings.group_by!r} is not one of the fields that are kept.")


def _has(specs: tuple[Spec, ...], name: str) -> bool:
    return any(name in (spec.path[0], spec.name) for spec in specs)


def unseen(settings: Settings, specs: tuple[Spec, ...], *roles: str) -> str | None:
    """What is wrong, if one of these settings names a field that no row has had."""
    for role in roles:
        named = getattr(settings, role) or ()
        for name in [named] if isinstance(named, str) else named:
            if not _has(specs, name):
                held = ", ".join(repr(spec.name) for spec in specs[:20] if spec.path not in (FORM, VERSION)) or "none"
                fix = "copy the rows to a new collection" if role == "embedding" else f"give {role}= again"
                return (
                    f"The setting {role} names {name!r}, but no row has had that field; the fields are {held}. "
                    f"If it is misspelt, {fix}. If its values come later, declare it with fields=."
                )
    return None


def unseen_ranking(settings: Settings, specs: tuple[Spec, ...]) -> str | None:
    """`unseen`, for the fields that decide which rows are kept."""
    if settings.evict == "none" or not (settings.keep_best or settings.evict == "worst"):
        return None
    return unseen(settings, specs, "score", *["niche"] * bool(settings.keep_best))


def missing_key(settings: Settings) -> InvalidInput:
    return InvalidInput(f"Field {settings.group_by!r} names each row's group, so every row needs one value for it.")


def _check_objectives(kind: KindName, stored: Settings | None, settings: Settings, changes: Mapping[str, Any]) -> None:
    if settings.objectives and kind != "search":
        raise InvalidInput("Only a search can have several objectives. Give a buffer goal='max' or goal='min'.")
    if stored and changes.keys() & {"goal", "objectives"} and stored.objectives != changes.get("objectives"):
        old, new = dict(stored.objectives or ()) or stored.goal, dict(changes.get("objectives") or ()) or settings.goal
        raise InvalidInput(
            f"goal is stored as {old!r}, and goal={new!r} would change the meaning of the stored results. "
            "Omit goal, use another name, or drop the search to start it again."
        )


def objective_fields(settings: Settings) -> tuple[Spec, ...]:
    """Each objective is a field too, unless it is the score itself."""
    return tuple(Spec((name,), "float64") for name, _ in settings.objectives or () if name != "score")


def shown_fields(kind: str, specs: Iterable[Spec]) -> list[Spec]:
    """The fields that users see."""
    return [spec for spec in specs if kind != "search" or spec.path not in (FORM, VERSION)]


def check_fields(kind: KindName, settings: Settings, specs: tuple[Spec, ...]) -> None:
    """Refuse fields that clash with the store's own columns or cannot play the part a setting gives them."""
    reserved = SYSTEM_COLUMNS + DERIVED_COLUMNS[kind]
    own = OWN_FIELDS[kind] + objective_fields(settings)
    for spec in specs[len(own) :]:
        if kind == "search" and spec in (Spec(FORM, "text"), Spec(VERSION, "text")):
            continue
        name = spec.path[0]
        if name in reserved:
            raise reserved_name(name)
        if settings.names is not None and name not in settings.names:
            raise InvalidInput(f"Field {name!r} is not one of the declared names {list(settings.names)}.")
        if name == settings.score and (spec.path[1:] or spec.shape or spec.variable):
            raise InvalidInput(f"Field {name!r} is the score, so it must be one number, not {spec.describe()}.")
        if name == settings.group_by and spec.path[1:]:
            raise missing_key(settings)
    if settings.embedding is not None and settings.embedding == settings.group_by:
        raise InvalidInput(f"Field {settings.group_by!r} cannot be both the embedding and group_by.")
    if settings.embedding in (*reserved, settings.score or "", *(spec.name for spec in own)):
        raise InvalidInput(f"embedding={settings.embedding!r} names the score or a column that the store fills.")
    if settings.embedding is not None and vector_spec(settings.embedding, specs) is None:
        vectors = [spec.name for spec in specs if len(spec.shape) == 1 and spec.dtype.startswith("float")]
        if alike := difflib.get_close_matches(settings.embedding, vectors, 1, _ALIKE):
            raise InvalidInput(
                f"embedding={settings.embedding!r} looks like a misspelling of the field {alike[0]!r}, whose vectors "
                "would get no codes. Drop the collection and correct the name or, if both are meant, declare fields=."
            )
    for role in ("score", "embedding", "group_by") if settings.declared else ():
        if (name := getattr(settings, role)) is not None and not any(s.path == (name,) for s in specs):
            raise InvalidInput(f"{role}={name!r} is not one of the declared fields.")
    kept = [names for names in (settings.names, settings.only) if names is not None]
    for name in filter(None, (settings.score, settings.embedding, *(settings.niche or ()))):
        never = settings.declared or any(not {name, name.partition(".")[0]} & set(names) for names in kept)
        if never and not _has(specs, name):
            raise InvalidInput(f"A setting names {name!r}, which is not one of the fields that are kept.")


def check_updatable(kind: KindName, settings: Settings, paths: Iterable[Path]) -> None:
    """Refuse new values for the fields that tie a row to others."""
    for name in (path[0] for path in paths):
        if name == settings.group_by:
            raise InvalidInput(f"Field {name!r} cannot be updated, since it names the row's group.")
        if kind == "episodes" and name in ("obs", *DERIVED_COLUMNS[kind], *(s.name for s in OWN_FIELDS[kind])):
            raise InvalidInput(
                f"Field {name!r} cannot be updated: in an episode set only the reward, the action and extra "
                "fields can. Delete the episode and add it again."
            )


def reserved_name(name: str) -> InvalidInput:
    return InvalidInput(f"Field {name!r} has the name of a column that the store fills. Choose another name.")
