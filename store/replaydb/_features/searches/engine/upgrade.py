"""Rewriting the searches of the first two formats, in which an action's whole floats were written as integers.

The second format kept them in the action's form. Where nothing did, the result is marked to answer for either spelling.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa

from replaydb._core.actions import STEM_BYTES, canonical, digest
from replaydb._core.forms import as_given
from replaydb._core.rows.layout import ROW_OVERHEAD
from replaydb._core.settings import FORM
from replaydb._features.searches.engine import history_view, tables
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of
from replaydb._kernel.storage.entry import Entry

_ATTEMPTS, _QUEUE = name_of(tables.attempts), name_of(tables.queue)
_POOLED = "temp.main.old_pooled"  # collection, id, text, form and on_policy of the samples
_SPELLED = "temp.main.old_spelled"  # collection, digest, id, text and form of the actions whose forms have floats
_RESPELLED = "temp.main.old_respelled"  # collection, digest, id, new_digest and new_text
_LETTERS = "'^[if]+'"
_IS_OLD = "old_spelling IS NOT NULL"
_PIECE = 2048


def rewrite(cursor: Cursor, searches: Sequence[Entry]) -> None:
    first_format = _of_first_format(cursor)
    text, _, _, on_policy = (column.name for column in searches[0].columns[:4])  # the same in every search
    forms = _form_columns(searches)
    form = " ".join(f"WHEN collection IN ({ids}) THEN {column}" for column, ids in forms.items())
    cursor.execute(
        f"""CREATE TEMP VIEW {_POOLED} AS SELECT collection, id, {text} AS text, {on_policy} AS on_policy,
            CASE {form} WHEN false THEN '' END AS form FROM {searches[0].table_name} WHERE part IS NULL"""
    )
    _mark_spellings(cursor, first_format)
    respelled = _find_floats(cursor)
    if respelled:
        _respell_records(cursor)
        cursor.execute(
            f"""UPDATE {searches[0].table_name} r SET {text} = new_text,
                variable_bytes = variable_bytes + strlen(new_text) - strlen({text})
            FROM {_RESPELLED} n WHERE (r.collection, r.id) = (n.collection, n.id)"""
        )
    _drop_letters(cursor, _ATTEMPTS, "form", "kept_bytes")
    _drop_letters(cursor, _QUEUE, "form", None)
    for column, ids in forms.items():
        _drop_letters(cursor, searches[0].table_name, column, "variable_bytes", f"collection IN ({ids})")
    for entry in searches:
        if entry.id in first_format:
            _start_standard_history(cursor, entry)
        if entry.id in respelled:
            history_view.learn_action_types(cursor, entry.id)
            history_view.create(cursor, entry)
    for dropped in (f"VIEW {_POOLED}", f"TABLE {_SPELLED}", f"TABLE {_RESPELLED}"):
        cursor.execute(f"DROP {dropped}")


def _of_first_format(cursor: Cursor) -> set[int]:
    """The second format gave them the brief history, and did not say so until it next saved their settings."""
    found = cursor.all(
        f"""SELECT id FROM {name_of(schema.collections)} WHERE kind = 'search'
        AND ((settings ->> 'history') IS NULL OR ((settings ->> 'history') = 'brief'
            AND id IN (SELECT collection FROM {_ATTEMPTS} WHERE row_id IS NOT NULL AND kept_bytes IS NULL)))"""
    )
    return {number for (number,) in found}


def _form_columns(searches: Sequence[Entry]) -> dict[str, str]:
    """The columns that hold forms, each with a list of the searches that use it so."""
    users: dict[str, list[str]] = {}
    for entry in searches:
        for column in entry.columns:
            if column.spec.path == FORM:
                users.setdefault(column.name, []).append(str(entry.id))
    return {column: ", ".join(ids) for column, ids in users.items()}


class _ImportReceipt(msgspec.Struct):
    first: int
    last: int


def _mark_spellings(cursor: Cursor, first_format: set[int]) -> None:
    """A spelling is lost if the first format or an import recorded the result, if the action's text has gone, or if
    `record` replaced an earlier result, whose form it then took. The ledger also takes `on_policy` from the pool."""
    imported = ["false"]
    for (value,) in cursor.all(f"SELECT value FROM {name_of(schema.state)} WHERE starts_with(key, 'imports:')"):
        with suppress(msgspec.DecodeError):
            receipt = msgspec.json.decode(value, type=_ImportReceipt)
            imported.append(f"a.row_id BETWEEN {receipt.first} AND {receipt.last}")
    cursor.execute(
        f"""UPDATE {_ATTEMPTS} t SET old_spelling = if(is_lost, 'lost', 'kept'), on_policy = known.on_policy FROM (
            SELECT a.number, p.on_policy, regexp_matches(coalesce(a.action, p.text, '0'), '[0-9]') AND (
                bool_or(a.kept_bytes IS NULL) OVER same OR coalesce(a.action, p.text) IS NULL
                OR (a.source != 'claim' AND coalesce(a.repeats, 1) = 1 AND a.number > min(a.number) OVER same)
                OR (a.source = 'record' AND a.form IS NULL AND list_bool_or([{", ".join(imported)}]))) AS is_lost
            FROM {_ATTEMPTS} a LEFT JOIN {_POOLED} p ON (p.collection, p.id) = (a.collection, a.row_id)
            WHERE a.row_id IS NOT NULL WINDOW same AS (PARTITION BY a.collection, a.digest, a.final)) known
        WHERE t.number = known.number"""
    )
    cursor.execute(
        f"""UPDATE {_QUEUE} SET old_spelling = 'lost' WHERE form IS NULL AND regexp_matches(action, '[0-9]')
            AND collection IN ({", ".join(map(str, first_format)) or "NULL"})"""
    )


def _find_floats(cursor: Cursor) -> set[int]:
    """An action's spelling is that of its result, or else that of the queue. Returns the searches that have any."""
    cursor.execute(
        f"""CREATE TEMP TABLE {_SPELLED} AS WITH given AS (
            SELECT a.collection, a.digest, a.row_id AS id, coalesce(a.action, p.text) AS text,
                coalesce(a.form, p.form) AS form, 2 * a.final::INT AS standing, a.number
            FROM {_ATTEMPTS} a LEFT JOIN {_POOLED} p ON (p.collection, p.id) = (a.collection, a.row_id)
            WHERE a.row_id IS NOT NULL
            UNION ALL SELECT collection, digest, NULL, action, form, 1, number FROM {_QUEUE})
        SELECT row_number() OVER () AS place, * FROM (
            SELECT collection, digest, max(id) OVER same AS id, text, form
            FROM given SEMI JOIN (FROM given WHERE contains(form, 'f')) USING (collection, digest)
            WINDOW same AS (PARTITION BY collection, digest)
            QUALIFY row_number() OVER (same ORDER BY standing DESC, number DESC) = 1)
        WHERE contains(form, 'f') AND text IS NOT NULL"""
    )
    cursor.execute(
        f"""CREATE TEMP TABLE {_RESPELLED}
        (collection BIGINT, digest BLOB, id BIGINT, new_digest BLOB, new_text VARCHAR)"""
    )
    found: set[int] = set()
    for start in range(1, cursor.one(f"SELECT count(*) FROM {_SPELLED}") + 1, _PIECE):
        piece = f"SELECT collection, digest, id, text, form FROM {_SPELLED} WHERE place BETWEEN ? AND ?"
        collections, digests, ids, texts, forms = map(
            list, zip(*cursor.all(piece, [start, start + _PIECE - 1]), strict=True)
        )
        new = [canonical(as_given(text, form)) for text, form in zip(texts, forms, strict=True)]
        columns = {"collection": collections, "digest": digests, "id": pa.array(ids, pa.int64())}
        columns |= {"new_digest": list(map(digest, new)), "new_text": [text.decode() for text in new]}
        with cursor.given(**columns):
            cursor.execute(f"INSERT INTO {_RESPELLED} FROM {GIVEN}")
        found.update(collections)
    return found


def link_parents(cursor: Cursor, collection: int) -> None:
    """A shard could not respell the parents that other shards held. After a merge, they are found by their stems."""
    mine = f"FROM {_ATTEMPTS} WHERE collection = {collection}"
    named = f"SELECT DISTINCT unhex(unnest(regexp_extract_all(hex(parents), '.{{32}}'))) AS digest {mine} AND {_IS_OLD}"
    _respell_parents(
        cursor,
        f"""(SELECT {collection} AS collection, p.digest, min(old.digest) AS new_digest
        FROM ({named} EXCEPT SELECT digest {mine}) p
        JOIN (SELECT digest {mine} AND {_IS_OLD}) old ON old.digest[:{STEM_BYTES}] = p.digest[:{STEM_BYTES}]
        GROUP BY p.digest)""",
    )


def _respell_parents(cursor: Cursor, respelled: str) -> None:
    cursor.execute(
        f"""UPDATE {_ATTEMPTS} t SET parents = new.parents FROM (
            SELECT number, unhex(string_agg(coalesce(hex(new_digest), parent), '' ORDER BY place)) AS parents
            FROM (SELECT collection, number, unnest(every) AS parent, generate_subscripts(every, 1) AS place FROM (
                SELECT collection, number, regexp_extract_all(hex(parents), '.{{32}}') AS every FROM {_ATTEMPTS}
                WHERE parents IS NOT NULL)) a
            LEFT JOIN {respelled} n ON n.collection = a.collection AND n.digest = unhex(parent)
            GROUP BY number HAVING count(new_digest) > 0) new
        WHERE t.number = new.number"""
    )


def _respell_records(cursor: Cursor) -> None:
    _respell_parents(cursor, _RESPELLED)
    for table in (_ATTEMPTS, _QUEUE, name_of(tables.claims)):
        cursor.execute(
            f"""UPDATE {table} t SET digest = new_digest, action = if(action IS NULL, NULL, new_text)
            FROM {_RESPELLED} n WHERE (t.collection, t.digest) = (n.collection, n.digest)"""
        )


def _drop_letters(cursor: Cursor, table: str, form: str, size: str | None, scope: str = "true") -> None:
    resized = f", {size} = {size} - strlen(regexp_extract({form}, {_LETTERS}))" if size else ""
    cursor.execute(
        f"""UPDATE {table} SET {form} = nullif(regexp_replace({form}, {_LETTERS}, ''), ''){resized}
        WHERE {scope} AND regexp_matches({form}, {_LETTERS})"""
    )


def _start_standard_history(cursor: Cursor, entry: Entry) -> None:
    """It takes from the pool what it would have kept of those results."""
    mine, pool = f"collection = {entry.id}", f"(FROM {entry.table_name} WHERE {entry.table().scope})"
    cursor.execute(
        f"""UPDATE {name_of(schema.collections)} SET settings = json_merge_patch(settings, '{{"history":"standard"}}')
        WHERE id = {entry.id}"""
    )
    cursor.execute(
        f"""UPDATE {_ATTEMPTS} t SET action = text, form = p.form,
            kept_bytes = coalesce(kept_bytes, 0) + coalesce(strlen(p.form), 0)
        FROM {_POOLED} p WHERE t.{mine} AND p.{mine} AND p.id = t.row_id AND t.final AND t.action IS NULL
            AND strlen(text) <= {history_view.LONGEST_ACTION["standard"]}"""
    )
    needed, values, sizes = history_view.needed_paths(entry), {}, []
    for column in history_view.field_columns(entry):
        spec, name = column.spec, column.name
        size = column.stored_size() if spec.variable else str(spec.nbytes)
        small = (
            f"{size} <= {history_view.LONGEST_VALUE}" if spec.variable else spec.elements <= history_view.MOST_NUMBERS
        )
        if small or spec.path in needed:
            values[name] = name if spec.path in needed else f"if({small}, {name}, NULL)"
            sizes.append(size)
    if not values:
        return
    latest = f"SELECT row_id AS id, max(number) AS number FROM {_ATTEMPTS} WHERE {mine} AND final GROUP BY row_id"
    kept = ", ".join(f"{value} AS {name}" for name, value in values.items())
    cursor.execute(
        f"""DELETE FROM {history_view.TABLE}
        WHERE {mine} AND seq IN (SELECT number FROM ({latest}) JOIN {pool} USING (id))"""
    )
    cursor.execute(
        f"""INSERT INTO {history_view.TABLE} BY NAME SELECT collection, number AS seq, id, {kept}
        FROM {pool} JOIN ({latest}) USING (id) ORDER BY number"""
    )
    cursor.execute(
        f"""UPDATE {_ATTEMPTS} SET kept_bytes = size + coalesce(strlen(form), 0) + coalesce(octet_length(parents), 0)
        FROM (SELECT seq, list_sum([{ROW_OVERHEAD}, {", ".join(sizes)}]) AS size FROM {history_view.TABLE} WHERE {mine})
        WHERE number = seq"""
    )


class _NotedClaim(msgspec.Struct):
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    holder: tuple[str, str, str]


def adopt_claim_notes(cursor: Cursor, notes: Path) -> None:
    """Format 0001 kept young claims in a file. Each line is `[token, claim]`, or `[token, null]` to cancel one."""
    noted: dict[str, _NotedClaim | None] = {}
    for line in notes.read_bytes().splitlines() if notes.exists() else ():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # cut short by a power cut or a full disk
            token, noted[token] = msgspec.json.decode(line, type=tuple[str, _NotedClaim | None])
    claims, attempts = name_of(tables.claims), name_of(tables.attempts)
    for claim in filter(None, reversed(noted.values())):
        cursor.execute(
            f"""INSERT INTO {claims} SELECT $1, $2, $3, $4, $5, $6, $7, $8, NULL, NULL
            WHERE $2 IN (SELECT id FROM {name_of(schema.collections)} WHERE kind = 'search')
                AND $1 NOT IN (SELECT token FROM {attempts})
                AND NOT EXISTS (FROM {claims} WHERE collection = $2 AND digest = $3)""",
            [claim.token, claim.collection, claim.digest, claim.action, claim.started, *claim.holder],
        )
