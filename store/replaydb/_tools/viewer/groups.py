"""The pages of a queue or its archive: by step, then by prompt, then one group's answers side by side."""

import math
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from markupsafe import Markup

from replaydb import NotFound
from replaydb._core.sql_text import literal
from replaydb._tools.report.markup import figure, panel
from replaydb._tools.viewer.columns import Row, ViewColumn
from replaydb._tools.viewer.drawing import MOST_POINTS, curve, fields
from replaydb._tools.viewer.listing import Listing, has_text
from replaydb._tools.viewer.values import Unread, html, is_number, messages_of, parsed
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage

_MOST_ANSWERS = 32  # on one page
_LONGEST_ANSWER = 2**18
_NONE = "(none)"
# What a field of each role is usually called, likeliest first.
_USUAL = {
    "step": "step global_step train_step iteration version policy_version epoch".split(),
    "prompt": "prompt prompt_text question problem query task instruction input prompt_ids prompt_tokens".split(),
    "reward": "reward rewards score return".split(),
}


def tabs(visit: Visit) -> list[str]:
    """The pages here that suit the collection."""
    if visit.stats.kind != "buffer" or not (roles := _Roles(visit)).is_grouped:
        return []
    return ["Steps", "Groups"] if roles.step else ["Groups"]


class _Roles:
    """Which fields are the step, the prompt and the reward: as the address says, or else by their names."""

    def __init__(self, visit: Visit) -> None:
        self._visit, own, settings = visit, visit.own_columns, visit.subject.settings
        stored = [column for column in own if column.spec]
        numbers = [column for column in stored if column.is_number]
        self._choices = {
            "step": [column for column in numbers if "INT" in column.type],
            "prompt": [column for column in stored if column.type != "BLOB"],
            "reward": numbers,
        }
        self.step = self._chosen("step", _USUAL["step"])
        self.prompt = self._chosen("prompt", [*_USUAL["prompt"], settings.group_by])
        self.reward = self._chosen("reward", [settings.score, *_USUAL["reward"]])
        self.group = next((c for c in own if c.name.startswith("_group") and not c.spec), None)
        self.is_grouped = bool(self.group or (self.prompt and self.reward))
        # Without the store's own groups, a group is the rows with one step and one prompt.
        self.keys = [f"coalesce({self.group.sql}, _id)"] if self.group else [_sql(self.step), _sql(self.prompt)]

    def _chosen(self, role: str, usual: list[Any]) -> ViewColumn | None:
        named = {column.name: column for column in self._choices[role]}
        if given := self._visit.text(f"{role}_field"):
            return named.get(given)
        return next((named[name] for name in usual if name in named), None)

    def link(self, path: str, /, **given: object) -> str:
        """It keeps the choice of fields, and the text that is looked for."""
        kept = {key: self._visit.text(key) for key in ("find", *(f"{role}_field" for role in _USUAL))}
        return self._visit.link(path, **kept | given)

    def form(self) -> PagePart:
        choices = [
            (role, [_NONE, *(column.name for column in columns)], getattr(getattr(self, role), "name", _NONE))
            for role, columns in self._choices.items()
        ]
        drawn = html.roles(self._visit.path, self._visit.arguments(find=self._visit.text("find")), choices)
        return PagePart(lambda: drawn, follows=False, paced=False)

    def groups(self, step: str = "") -> str:
        """A query with a row for each group: of one step, if that is given, and with the text that is looked for."""
        visit, reward = self._visit, f"{_sql(self.reward)}::DOUBLE"
        find = visit.text("find")
        matches = f"count(*) FILTER ({has_text(visit.own_columns, find)})"
        counted, having = (f", {matches} AS matches", f" HAVING {matches} > 0") if find else ("", "")
        chosen = f"WHERE {_sql(self.step)} = {literal(step)}" * bool(step)
        return f"""(SELECT {self.keys[0] if self.group else "min(_id)"} AS "group", min({_sql(self.step)}) AS step,
    first({_sql(self.prompt)}) AS prompt, count(*) AS answers{counted},
    avg({reward}) AS mean_reward, min({reward}) AS min_reward, max({reward}) AS max_reward
FROM {visit.subject.view} {chosen} GROUP BY {", ".join(self.keys)}{having})"""


def _sql(column: ViewColumn | None) -> str:
    return column.sql if column else "NULL::INTEGER"


def steps(visit: Visit) -> WebPage:
    roles = _Roles(visit)
    if roles.step is None or visit.text("find"):
        return groups(visit)
    source = f"""(SELECT step, count(*) AS groups, sum(answers)::BIGINT AS answers, avg(mean_reward) AS mean_reward,
    min(min_reward) AS min_reward, max(max_reward) AS max_reward,
    count(*) FILTER (min_reward = max_reward) AS groups_with_equal_rewards
FROM {roles.groups()} WHERE step IS NOT NULL GROUP BY step)"""

    def plots() -> Markup:
        spans = f"SELECT *, ntile({MOST_POINTS}) OVER (ORDER BY step) AS span FROM {source}"
        equal = "sum(groups_with_equal_rewards) / sum(groups)"
        found = visit.rows(f"SELECT min(step), avg(mean_reward), {equal} FROM ({spans}) GROUP BY span ORDER BY 1")
        label, drawn = roles.step.name if roles.step else "", Markup()
        for n, title, span in (1, "Mean reward", ()), (2, "Share of groups whose rewards are all equal", (0, 1)):
            points = [(row[0], row[n], roles.link("/groups", step=row[0])) for row in found]
            drawn += panel(title, curve(points, label, title, span))
        return drawn if found else Markup()

    listing = Listing(
        visit, source, "steps", partial(visit.columns, source), lambda row: roles.link("/groups", step=row["step"]),
        example="groups_with_equal_rewards > 0", searches_itself=True,
    )  # fmt: skip
    return WebPage("Steps", {"roles": roles.form(), "plots": PagePart(plots), **listing.parts()}, "Steps")


def groups(visit: Visit) -> WebPage:
    roles, step = _Roles(visit), visit.text("step")
    source = roles.groups(step)
    listing = Listing(
        visit, source, "groups", partial(visit.columns, source), lambda row: roles.link("/group", id=row["group"]),
        example="min_reward < max_reward", searches_itself=True,
    )  # fmt: skip
    title = f"Groups of {roles.step.name} {step}" if step and roles.step else "Groups"
    return WebPage(title, ({} if step else {"roles": roles.form()}) | listing.parts(), "Groups")


def group(visit: Visit) -> WebPage:
    roles, number, skipped = _Roles(visit), visit.whole("id"), max(0, visit.whole("from", 0))
    view = visit.subject.view
    same = (f"{key} IS NOT DISTINCT FROM (SELECT {key} FROM {view} WHERE _id = {number})" for key in roles.keys)
    members = " AND ".join(same)  # so any of its rows names the group

    def answers() -> Markup:
        reward, order = _sql(roles.reward), "ASC" if visit.subject.settings.goal == "min" else "DESC"
        ranked = visit.rows(
            f"SELECT _id, {reward} FROM {view} WHERE {members} ORDER BY isnan({reward}), 2 {order}, _id"
        )
        ids = [row[0] for row in ranked[skipped : skipped + _MOST_ANSWERS]]
        wanted = [column for column in visit.own_columns if column.spec or column.name == "_id"]
        rest = f"FROM {view} WHERE _id IN ({', '.join(map(str, ids))})"
        if not (rows := visit.read(wanted, rest, _LONGEST_ANSWER) if ids else []):
            raise NotFound(f"Group {number} is not held. It may have been consumed, moved or evicted.")
        rows.sort(key=lambda row: ids.index(row["_id"]))
        rewards = [value for _, value in ranked if value is not None and math.isfinite(value)]
        step = rows[0][roles.step.name] if roles.step else None
        back = ("all groups", roles.link("/groups"))
        if roles.step and step is not None:
            back = (f"groups of {roles.step.name} {step}", roles.link("/groups", step=step))
        turns = [
            visit.changed(**{"from": skipped + n}) * (0 <= skipped + n < len(ranked))
            for n in (-_MOST_ANSWERS, _MOST_ANSWERS)
        ]
        return _side_by_side(visit, roles, rows, fmean(rewards) if rewards else None, back, turns, len(ranked))

    return WebPage(f"Group {number}", {"answers": PagePart(answers)}, "Groups")


def _side_by_side(
    visit: Visit,
    roles: _Roles,
    rows: list[Row],
    mean: float | None,
    back: tuple[str, str],
    turns: list[str],
    count: int,
) -> Markup:
    shared = _take_shared(rows, roles)
    cards = []
    for row in rows:
        number, reward = row.pop("_id"), row.pop(roles.reward.name) if roles.reward else None
        gain = reward - mean if reward is not None and mean is not None and math.isfinite(reward) else 0
        values = sorted(((n, v) for n, v in row.items() if v is not None), key=lambda item: _prominence(item[1]))
        body = [(n, visit.shown.brief(v) if _prominence(v) else visit.shown.full(v)) for n, v in values]
        cards.append((visit.link("/row", id=number), number, figure(reward), gain, body))
    prompt = {name: value for name, value in shared.items() if not is_number(value)}
    numbers = [(name, figure(value)) for name, value in shared.items() if is_number(value)]
    numbers = [("answers", figure(count)), *[("mean reward", figure(mean))] * (mean is not None), *numbers]
    return html.group(back, numbers, fields(visit, prompt) if prompt else "", cards, *turns)


def _prominence(value: Any) -> int:
    """Text comes first and in full. Numbers and arrays follow briefly."""
    return 2 if isinstance(value, np.ndarray) and value.ndim == 1 else int(is_number(value) or type(value) is bool)


def _take_shared(rows: list[Row], roles: _Roles) -> Row:
    """Take out of the rows what they all have, including the turns with which their conversations begin."""
    shared: Row = {}
    for name in [name for name in rows[0] if name not in ("_id", getattr(roles.reward, "name", ""))]:
        values = [parsed(row[name]) if messages_of(row[name]) and type(row[name]) is str else row[name] for row in rows]
        is_prompt = name == getattr(roles.prompt, "name", "")
        if (len(rows) > 1 or is_prompt) and all(_same(values[0], value) for value in values):
            shared |= {name: values[0]} if values[0] is not None else {}
            for row in rows:
                del row[name]
        elif len(rows) > 1 and all(isinstance(value, list) and messages_of(value) for value in values):
            alike = [all(turn == turns[0] for turn in turns) for turns in zip(*values, strict=False)]
            if begun := [*alike[: min(map(len, values)) - 1], False].index(False):
                shared[name] = values[0][:begun]
                for row, value in zip(rows, values, strict=True):
                    row[name] = value[begun:]
    return shared


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return bool(np.array_equal(one, other))
    return not isinstance(one, Unread) and bool(one == other)
