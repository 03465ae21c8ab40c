import pytest

from replaydb._files.formats import open_source


class Table:
    """A whole file as plain lists by column name, with None where a value is absent."""

    def __init__(self, path, **options):
        with open_source(path, **options) as source:
            self.types = {c.name: (c.dtype, *c.shape) if c.shape else c.dtype for c in source.columns}
            self.values = {column.name: [] for column in source.columns}
            for chunk in source.chunks():
                for column in source.columns:
                    pairs = zip(chunk.columns[column.path], chunk.has(column.path), strict=True)
                    self.values[column.name] += [_plain(value) if has else None for value, has in pairs]
            assert all(len(values) == source.rows for values in self.values.values())
            self.notes = "\n".join(source.notes)


def _plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.fixture
def load():
    return Table


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    return lambda content, name="data.csv", **options: Table(save(content, name), **options)
